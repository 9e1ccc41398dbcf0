//! A topic's current view, and the earlier ones that readers are still in.

use std::cell::RefCell;
use std::rc::Rc;

use geminga_log::{Log, LogError};

use super::record::{ANNEX_PREFIX, NOTE, Outline};
use super::view::View;

/// Beyond this, the readers of the oldest view are moved on, so that they cannot fill the disk.
const EARLIER_VIEWS_MAX: usize = 2;

pub(super) struct Views {
    pub log: Log,
    /// Oldest first. The last is the one that the note names.
    open: RefCell<Vec<Rc<View>>>,
}

/// `None` if the note came back with a backup, and a later view has since replaced this one.
async fn load_view(log: &Log, outline: Outline) -> Result<Option<View>, LogError> {
    let annex = log.annex(&outline.annex()).await?;
    let is_cut = annex.start().0 > 0 || outline.entries > 0 && annex.end().0 <= outline.entries;
    if is_cut && log.floor().is_raised() {
        tracing::warn!("a restored topic's compacted view had been deleted, and starts afresh");
        annex.close().await?;
        log.write_notes(vec![(NOTE.to_owned(), None)]).await?;
        return log.delete_annex(&outline.annex()).await.map(|()| None);
    }
    let loaded = View::load(outline, annex.clone()).await;
    if loaded.is_err() {
        let _ = annex.close().await;
    }
    loaded.map(Some)
}

impl Views {
    /// Opens the view that the note names, and deletes whatever else compaction has left.
    pub async fn load(log: &Log) -> Result<Self, LogError> {
        let note = log.note(NOTE);
        let outline = note.map(|note| Outline::decode(&note)).transpose()?;
        let current = outline.map(|outline| outline.annex());
        for annex in log.annexes() {
            if annex.starts_with(ANNEX_PREFIX) && Some(&annex) != current.as_ref() {
                log.delete_annex(&annex).await?;
            }
        }
        let mut open = Vec::new();
        if let Some(outline) = outline {
            open.extend(load_view(log, outline).await?.map(Rc::new));
        }
        Ok(Self {
            log: log.clone(),
            open: RefCell::new(open),
        })
    }

    pub fn current(&self) -> Option<Rc<View>> {
        self.open.borrow().last().cloned()
    }

    /// Of the current view. Without one the horizon is 0.
    pub fn outline(&self) -> Outline {
        let open = self.open.borrow();
        open.last().map(|view| view.outline).unwrap_or_default()
    }

    /// Asks each view, the newest first.
    pub fn find<T>(&self, ask: impl Fn(&View) -> Option<T>) -> Option<T> {
        self.open.borrow().iter().rev().find_map(|view| ask(view))
    }

    /// Makes a view, which is wholly durable, the current one. After an error the note may name
    /// either, so both are left for the next load.
    pub async fn switch_to(&self, view: View) -> Result<(), LogError> {
        let note = (NOTE.to_owned(), Some(view.outline.encode()));
        let written = self.log.write_notes(vec![note]).await;
        match written {
            Ok(()) => self.open.borrow_mut().push(Rc::new(view)),
            Err(_) => drop(view.annex.close().await),
        }
        written
    }

    /// Takes out an earlier view that should be deleted now.
    pub fn withdraw(&self) -> Option<Rc<View>> {
        let mut open = self.open.borrow_mut();
        let (_, earlier) = open.split_last()?;
        let unread = earlier.iter().position(|view| Rc::strong_count(view) == 1);
        let index = unread.or((earlier.len() > EARLIER_VIEWS_MAX).then_some(0))?;
        let view = open.remove(index);
        view.withdrawn.set(true);
        Some(view)
    }

    /// Deletes every view. That takes only metadata, so it works on a full disk.
    pub async fn delete_all(&self) -> Result<(), LogError> {
        self.log.write_notes(vec![(NOTE.to_owned(), None)]).await?;
        let (views, mut deleted) = (self.open.take(), Ok(()));
        views.iter().for_each(|view| view.withdrawn.set(true));
        for view in views {
            deleted = deleted.and(discard(&self.log, &view.outline.annex(), &view.annex).await);
        }
        deleted
    }

    pub async fn close(&self) {
        let open = self.open.borrow().clone();
        for view in open {
            // The next load recovers an annex that could not be closed.
            let _ = view.annex.close().await;
        }
    }
}

/// Closes an annex and deletes it.
pub(super) async fn discard(log: &Log, name: &str, annex: &Log) -> Result<(), LogError> {
    // Deleting does not need it to have closed cleanly.
    let _ = annex.close().await;
    log.delete_annex(name).await
}
