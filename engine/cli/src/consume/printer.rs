//! Takes entries from the partitions in turn, prints their messages, and then acknowledges them.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Write};
use std::task::{Context, Poll};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use geminga_netproto::client::{AckTarget, Assembled, Assembler, ClientError, Delivery, Message};
use geminga_netproto::pulsar::proto::MessageMetadata;

use super::Style;
use super::feed::Feed;
use super::line::Line;
use super::output::Output;
use super::schemas::Schemas;

/// What has arrived is printed at once, up to about this much to a write.
const PRINT_BYTES: usize = 16 << 10;

/// For an entry once it is decompressed, and for all the chunks that await the rest of their
/// messages. Stock clients batch 128 KiB, so one that claims more than this is likelier a bomb.
pub(super) const BODY_BYTES_MAX: usize = 128 << 20;

pub struct Printer {
    feeds: Vec<Feed>,
    /// The feed of the entry in hand.
    turn: usize,
    /// Messages still to gather.
    left: u64,
    unreadable: u64,
    assembler: Assembler,
    schemas: Schemas,
    style: Style,
    output: Output,
}

impl Printer {
    pub fn new(feeds: Vec<Feed>, schemas: Schemas, style: Style, count: u64) -> Result<Self> {
        Ok(Self {
            feeds,
            turn: 0,
            left: count,
            unreadable: 0,
            assembler: Assembler::new(BODY_BYTES_MAX),
            schemas,
            style,
            output: Output::start()?,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let printed = match self.gather_all().await {
            // The reader, such as `head`, has all that it wants.
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) =>
            {
                Ok(())
            }
            Err(error) if error.is::<io::Error>() => Err(error),
            // What came before an unreadable message is printed all the same.
            gathered => gathered.and(self.print().await),
        };
        // Its reply shows that the broker has the last acks.
        let closed = try_join_all(self.feeds.into_iter().map(|feed| feed.consumer.close())).await;
        printed?;
        closed.context("the last messages may be delivered again")?;
        ensure!(
            self.unreadable == 0,
            "could not read {} of the messages",
            self.unreadable
        );
        Ok(())
    }

    async fn gather_all(&mut self) -> Result<()> {
        while self.left > 0 {
            let next = match poll_fn(|cx| self.poll_next(cx)).now_or_never() {
                Some(next) => next,
                None => {
                    self.print().await?;
                    poll_fn(|cx| self.poll_next(cx)).await
                }
            };
            match next {
                Some(Ok(delivery)) => self.gather_entry(delivery).await?,
                Some(Err(error @ ClientError::BadEntry { .. })) => self.pass_over(error.into())?,
                Some(Err(ClientError::ClosedByBroker)) => self.feeds[self.turn].follow().await?,
                Some(Err(error)) => return Err(error.into()),
                None => return self.print().await,
            }
        }
        self.print().await
    }

    /// `None` at the end of a terminated topic.
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Delivery, ClientError>>> {
        for _ in 0..self.feeds.len() {
            self.turn = (self.turn + 1) % self.feeds.len();
            if let Poll::Ready(next) = self.feeds[self.turn].poll_delivery(cx) {
                return Poll::Ready(Some(next));
            }
        }
        match self
            .feeds
            .iter()
            .all(|feed| feed.consumer.has_reached_end())
        {
            true => Poll::Ready(None),
            false => Poll::Pending,
        }
    }

    async fn print(&mut self) -> Result<()> {
        self.output.print().await.context("cannot print")?;
        Ok(self.feeds.iter_mut().try_for_each(Feed::ack_gathered)?)
    }

    async fn gather_entry(&mut self, delivery: Delivery) -> Result<()> {
        let id = delivery.id;
        let (delivery, chunks) = match self.assembler.take(self.turn, delivery) {
            Ok(Assembled::Whole { delivery, earlier }) => (delivery, earlier),
            Ok(Assembled::Partial) => return Ok(()),
            // A producer that sends again leaves these, so they are no reason to fail.
            Ok(Assembled::Stray) => {
                self.warn(&anyhow!("entry {id} is a chunk without those before it"));
                return Ok(());
            }
            Err(error) => return self.pass_over(error.into()),
        };
        let (metadata, messages) = match unpack(&delivery, self.style) {
            Ok(unpacked) => unpacked,
            Err(error) => return self.pass_over(error),
        };
        let decoding = match self.style.raw {
            true => None,
            false => self.schemas.of(&metadata).await?,
        };
        let mut are_all_gathered = true;
        for message in &messages {
            if self.left == 0 {
                return Ok(());
            }
            self.left -= 1;
            let line = Line {
                topic: Some(&self.feeds[self.turn].topic),
                metadata: &metadata,
                message,
            };
            match line.render(decoding.as_deref(), self.style) {
                Ok(text) => {
                    self.output.gather(&text);
                    self.feeds[self.turn].gathered.push(message.into());
                }
                Err(error) => {
                    are_all_gathered = false;
                    self.pass_over(error)?;
                }
            }
            if self.output.gathered_bytes() >= PRINT_BYTES {
                self.print().await?;
            }
        }
        if are_all_gathered {
            let gathered = &mut self.feeds[self.turn].gathered;
            // A broker may take acks of whole entries only.
            while gathered.pop_if(|target| target.id == id).is_some() {}
            gathered.extend(chunks.into_iter().chain([id]).map(AckTarget::from));
        }
        Ok(())
    }

    fn pass_over(&mut self, error: anyhow::Error) -> Result<()> {
        if !self.style.keep_going {
            let topic = &self.feeds[self.turn].topic;
            bail!("{topic}: {error:#} (--keep-going passes over it)");
        }
        self.unreadable += 1;
        self.warn(&error);
        Ok(())
    }

    fn warn(&self, error: &anyhow::Error) {
        let topic = &self.feeds[self.turn].topic;
        writeln!(io::stderr(), "passed over: {topic}: {error:#}").ok();
    }
}

pub(super) fn unpack(delivery: &Delivery, style: Style) -> Result<(MessageMetadata, Vec<Message>)> {
    let (metadata, messages) = delivery.unpack(BODY_BYTES_MAX)?;
    if let Some(key) = metadata.encryption_keys.first().filter(|_| !style.raw) {
        let (id, key) = (delivery.id, key.key.chars().take(100).collect::<String>());
        bail!("entry {id} is encrypted with the key {key:?}; --raw prints it as it is");
    }
    Ok((metadata, messages))
}
