//! Random adds, reads, fences and deletions under random faults, compared with a model.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::panic::catch_unwind;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytesize::ByteSize;
use futures::future::{Either, select};
use geminga_bookie::{AddClass, AddError, Answer, Entry, EntryId, LedgerId, Reordered};
use geminga_shard::random::below;
use geminga_shard::sim::{self, Counters, Event, Host, Op, Process, Simulation};
use geminga_shard::time;

use crate::machine::*;

const ROUNDS: usize = 10;
const WRITERS: usize = 4;
/// Beyond this many ledgers, deletions outrun the writers.
const LEDGERS_KEPT: u64 = 16;

/// What the bookie has promised about one ledger.
#[derive(Clone, Copy, Default)]
struct Promised {
    sent: u64,
    /// Entries below this were confirmed, or read back after a restart.
    stored: u64,
    fenced: bool,
    deleting: bool,
    deleted: bool,
}

#[derive(Default)]
struct Model {
    ledgers: RefCell<BTreeMap<LedgerId, Promised>>,
    created: Cell<u64>,
    /// An I/O error is being injected, so any request may fail.
    failing: Cell<bool>,
}

impl Model {
    fn get(&self, id: LedgerId) -> Promised {
        self.ledgers.borrow()[&id]
    }

    fn update(&self, id: LedgerId, change: impl FnOnce(&mut Promised)) {
        change(self.ledgers.borrow_mut().get_mut(&id).unwrap());
    }

    fn live(&self) -> Vec<LedgerId> {
        let ledgers = self.ledgers.borrow();
        let live = ledgers.iter().filter(|(_, it)| !it.deleted);
        live.map(|(&id, _)| id).collect()
    }

    fn pick(&self) -> Option<LedgerId> {
        let live = self.live();
        live.get(below(live.len() as u64) as usize).copied()
    }
}

/// Mostly small, with some larger than a batch and a few larger than a small segment.
fn expected(ledger: LedgerId, id: u64) -> Entry {
    let hash = (ledger.0 << 20 | id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let bytes_max = match hash % 64 {
        0 => 70_000,
        1..8 => 9000,
        _ => 600,
    };
    entry(ledger, id, (hash / 64 % bytes_max) as usize)
}

async fn pause(micros_max: u64) {
    time::sleep(Duration::from_micros(below(micros_max))).await;
}

async fn write_ledgers(node: Node, model: Rc<Model>) {
    loop {
        pause(20_000).await;
        model.created.update(|count| count + 1);
        let id = ledger(model.created.get());
        model.ledgers.borrow_mut().insert(id, Promised::default());
        match write_ledger(&node, &model, id).await {
            Ok(()) | Err(AddError::Fenced | AddError::Deleted | AddError::NotAdmitted) => {}
            Err(AddError::NoSpace) => pause(100_000).await,
            Err(error) => assert!(model.failing.get(), "ledger {id}: {error}"),
        }
    }
}

async fn write_ledger(node: &Node, model: &Model, id: LedgerId) -> Result<(), AddError> {
    let class = [AddClass::Data, AddClass::Data, AddClass::Reserved][below(3) as usize];
    let stream = node.open(id, class).await?;
    let (mut sent, mut seen) = (0, None);
    for _ in 0..below(12) {
        for _ in 0..=below(8) {
            stream.add(&expected(id, sent))?;
            assert!(
                !model.get(id).fenced,
                "ledger {id} took an add after its fence"
            );
            sent += 1;
            model.update(id, |it| it.sent = sent);
        }
        while EntryId::after(seen).0 < sent {
            seen = Some(poll_fn(|cx| stream.poll_confirmed(cx, seen)).await?);
            model.update(id, |it| it.stored = EntryId::after(seen).0);
        }
        pause(10_000).await;
    }
    Ok(())
}

async fn read_ledgers(node: Node, model: Rc<Model>) {
    loop {
        pause(6000).await;
        let Some(id) = model.pick().filter(|&id| model.get(id).stored > 0) else {
            continue;
        };
        let first = below(model.get(id).stored);
        match node.read(id, first, u64::MAX, below(40_000) as usize).await {
            Answer::Found(entries) => _ = compare(id, first, entries),
            Answer::Unknown(_) if model.failing.get() => {}
            _ if model.get(id).deleting => {}
            answer => panic!("confirmed entry {first} of ledger {id} is lost: {answer:?}"),
        }
    }
}

async fn fence_and_delete(node: Node, model: Rc<Model>, gate: Rc<Gate>) {
    loop {
        pause(15_000).await;
        let Some(id) = model.pick() else { continue };
        if below(3) == 0 {
            let stored = model.get(id).stored;
            if let Ok(last_confirmed) = node.bookie(id).fence(id).await {
                let knows_all = EntryId::after(last_confirmed).0 + 1 >= stored;
                assert!(knows_all || model.get(id).deleting, "ledger {id} is lost");
                model.update(id, |it| it.fenced = true);
            }
        } else if below(LEDGERS_KEPT) < model.live().len() as u64 {
            gate.closed.borrow_mut().insert(id);
            model.update(id, |it| it.deleting = true);
            match node.bookie(id).delete(&[id]).await {
                Ok(()) => model.update(id, |it| it.deleted = true),
                Err(error) => assert!(model.failing.get(), "ledger {id}: {error}"),
            }
        }
    }
}

/// Returns the id after the last entry.
fn compare(id: LedgerId, first: u64, entries: Vec<Entry>) -> u64 {
    for (number, found) in (first..).zip(&entries) {
        assert!(*found == expected(id, number), "{:?}", found.header);
    }
    first + entries.len() as u64
}

/// Checks every promise against a bookie that has just started.
async fn audit(node: &Node, model: &Model) {
    let ledgers = model.ledgers.borrow().clone();
    for (id, promised) in ledgers {
        if promised.deleted {
            for number in [0, promised.stored.saturating_sub(1)] {
                let answer = node.read_one(id, number).await;
                assert_eq!(answer, Answer::Absent, "deleted ledger {id}");
            }
        } else if !promised.deleting {
            let mut next = 0;
            let end = loop {
                match node.read(id, next, u64::MAX, 1 << 20).await {
                    Answer::Found(entries) => next = compare(id, next, entries),
                    Answer::Unknown(why) => panic!("entry {next} of ledger {id}: {why}"),
                    end => break end,
                }
            };
            assert!(
                next >= promised.stored,
                "confirmed entry {next} of ledger {id} is lost: {end:?}"
            );
            assert!(next <= promised.sent);
            model.update(id, |it| it.stored = next);
            if promised.fenced {
                let refused = node.open(id, AddClass::Data).await.err();
                assert_eq!(refused, Some(AddError::Fenced), "fence of {id} is lost");
            }
        }
    }
}

/// Resolves in the middle of one of the next `ops_max` disk operations that `counts`.
fn during_an_operation(ops_max: u64, counts: fn(Op) -> bool) -> impl Future<Output = ()> {
    let mut left = 1 + below(ops_max);
    Host::current().disk().wait_for(move |op, _| {
        left -= u64::from(counts(op));
        left == 0
    })
}

/// Fails one of the next `ops_max` disk operations that `counts`.
fn fail_an_operation(model: &Model, ops_max: u64, counts: fn(Op) -> bool) {
    let mut before = below(ops_max) as i64;
    model.failing.set(true);
    Host::current().disk().fail_when(move |op, _| {
        before -= i64::from(counts(op));
        counts(op) && before == -1
    });
}

fn any_kind_of_operation() -> (u64, fn(Op) -> bool) {
    match below(4) {
        0 => (300, |_| true),
        1 => (60, |op| op == Op::SyncedWrite),
        2 => (40, |op| matches!(op, Op::Sync | Op::SyncDir)),
        _ => (60, |op| !matches!(op, Op::Read | Op::SyncedWrite)),
    }
}

fn crash(process: Process, model: &Model) {
    match below(3) {
        0 => process.kill(),
        _ => Host::current().power_cut(),
    }
    Host::current().disk().heal();
    model.failing.set(false);
}

/// Starts the bookie, after any number of starts that crash or meet an error.
async fn start(machine: &mut Machine, model: &Model) -> Node {
    loop {
        machine.options.shards = 1 + below(3) as usize;
        let (process, started) = machine.launch();
        let fault = below(5);
        if fault == 0 {
            fail_an_operation(model, 80, |_| true);
        }
        let interruption = async {
            match fault {
                1 | 2 => during_an_operation(80, |_| true).await,
                _ => pending().await,
            }
        };
        match select(started, pin!(interruption)).await {
            Either::Left((Ok(node), _)) if fault != 0 => return node,
            Either::Left((Err(error), _)) => assert!(fault == 0, "cannot start: {error}"),
            _ => {}
        }
        crash(process, model);
    }
}

async fn work_until_a_fault(machine: &Machine, node: Node, model: &Rc<Model>) {
    let process = node.process;
    for _ in 0..WRITERS {
        process.spawn(write_ledgers(node.clone(), model.clone()));
    }
    process.spawn(read_ledgers(node.clone(), model.clone()));
    let gate = machine.gate.clone();
    process.spawn(fence_and_delete(node.clone(), model.clone(), gate));

    pause(300_000).await;
    if below(4) == 0 {
        machine.disk.fill(below(600_000));
        pause(600_000).await;
    }
    let (ops_max, counts) = any_kind_of_operation();
    let patience = Duration::from_millis(500);
    match below(6) {
        0 => {
            model.failing.set(true);
            futures::future::join_all(node.bookies.iter().map(|it| it.stop())).await;
        }
        1 | 2 => {
            fail_an_operation(model, ops_max, counts);
            _ = time::timeout(patience, node.bookies[0].failed()).await;
            pause(20_000).await;
        }
        _ => _ = time::timeout(patience, during_an_operation(ops_max, counts)).await,
    }
    crash(process, model);
}

async fn run() -> Counters {
    let mut machine = match below(3) {
        0 => Machine::new().with_separate_journal(),
        _ => Machine::new(),
    };
    if below(4) == 0 {
        machine.disk.set_capacity(3 << 20);
    }
    let config = &mut machine.options.config;
    config.segment_bytes = ByteSize::kib([64, 128, 256][below(3) as usize]);
    config.move_delay_ms = below(200);
    config.reorder_delay_ms = below(100);
    config.reorder_below_run_bytes = ByteSize::kib([4, 64][below(2) as usize]);
    config.prewrite = below(4) > 0;
    machine.options.memory_bytes = [16 << 10, 128 << 10][below(2) as usize];

    let model = Rc::new(Model::default());
    for _ in 0..ROUNDS {
        let node = start(&mut machine, &model).await;
        audit(&node, &model).await;
        if below(3) > 0 {
            machine.disk.unfill();
        }
        work_until_a_fault(&machine, node, &model).await;
    }

    let node = machine.start().await;
    audit(&node, &model).await;
    node.delete(&model.live()).await;
    node.stop().await;
    for extension in ["segment", "index"] {
        let left = machine.files(extension);
        assert!(left.is_empty(), "{left:?}");
    }
    sim::counters()
}

#[test]
fn nothing_confirmed_is_lost_and_nothing_deleted_returns() {
    let mut faults = Counters::default();
    let seeds = sim::seeds(60);
    let reordered = Rc::new(Cell::new(0));
    for seed in seeds.clone() {
        let counter = reordered.clone();
        faults += Simulation::new(seed).time_limit(TIME_LIMIT).run(async {
            sim::observe(move |_: &Reordered| counter.update(|count| count + 1));
            run().await
        });
    }
    println!("{faults}{} segments reordered", reordered.get());
    let kinds = [
        Event::Kill,
        Event::TornWrite,
        Event::ReorderedWrite,
        Event::LostDirectoryChange,
        Event::FailedWrite,
        Event::FailedSync,
    ];
    assert!(
        seeds.count() < 20 || kinds.iter().all(|&kind| faults[kind] > 0) && reordered.get() > 0
    );
}

#[test]
fn confirming_before_the_sync_is_caught() {
    let caught = (0..10).any(|seed| {
        let simulation = || Simulation::new(seed).plant("ack_before_sync").run(run());
        let panic = catch_unwind(simulation).err();
        let message = panic.and_then(|panic| panic.downcast::<String>().ok());
        message.is_some_and(|message| message.contains("is lost"))
    });
    assert!(caught);
}
