//! Which of a switchboard's lines each of the client's commands takes.
//!
//! A command that opens a producer or a consumer, or is for a transaction coordinator, waits for a
//! lookup. Later ones about the same subject wait behind it, so their order holds.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::Bytes;
use geminga_broker::transaction::coordinator_topic;
use geminga_netproto::pulsar::Command;
use geminga_netproto::pulsar::proto::CommandLookupTopic;

use super::Hangup;

/// The line that the connection began with. It takes whatever needs no particular broker.
pub(super) const HOME: usize = 0;

/// An id that the broker refused stays until the client closes it, so this also ends such a leak.
const ROUTES_MAX: usize = 100_000;

/// What a waiting frame costs beside its bytes.
const FRAME_OVERHEAD_BYTES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Producer(u64),
    Consumer(u64),
    Coordinator(u64),
}

enum Route {
    Line(usize),
    Asking { frames: Vec<Bytes>, lasts: bool },
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Take(usize),
    /// The frame is kept until this has been answered on the home line.
    LookUp(CommandLookupTopic),
    Wait,
}

#[derive(Default)]
pub(super) struct Routes {
    routes: BTreeMap<Subject, Route>,
    /// A lookup borrows the request id of the command that waits for it, which no other can have.
    asking: BTreeMap<u64, Subject>,
    waiting_bytes: usize,
}

/// What a command is about, and whether its route is needed afterwards.
fn subject(command: &Command) -> Option<(Subject, bool)> {
    use Subject::{Consumer, Coordinator, Producer};
    Some(match command {
        Command::Send(it) => (Producer(it.producer_id), true),
        Command::Producer(it) => (Producer(it.producer_id), true),
        Command::CloseProducer(it) => (Producer(it.producer_id), false),
        Command::Ack(it) => (Consumer(it.consumer_id), true),
        Command::Flow(it) => (Consumer(it.consumer_id), true),
        Command::Subscribe(it) => (Consumer(it.consumer_id), true),
        Command::RedeliverUnacknowledgedMessages(it) => (Consumer(it.consumer_id), true),
        Command::GetLastMessageId(it) => (Consumer(it.consumer_id), true),
        Command::Seek(it) => (Consumer(it.consumer_id), true),
        Command::ConsumerStats(it) => (Consumer(it.consumer_id), true),
        // It may be refused, and then the consumer goes on.
        Command::Unsubscribe(it) => (Consumer(it.consumer_id), true),
        Command::CloseConsumer(it) => (Consumer(it.consumer_id), false),
        // Nothing tells a client that a coordinator has moved, so it is looked up each time.
        Command::TcClientConnectRequest(it) => (Coordinator(it.tc_id), false),
        Command::NewTxn(it) => (Coordinator(it.tc_id()), false),
        Command::AddPartitionToTxn(it) => (Coordinator(it.txnid_most_bits()), false),
        Command::AddSubscriptionToTxn(it) => (Coordinator(it.txnid_most_bits()), false),
        Command::EndTxn(it) => (Coordinator(it.txnid_most_bits()), false),
        _ => return None,
    })
}

fn lookup_for(command: &Command, subject: Subject) -> Option<CommandLookupTopic> {
    let (request_id, topic) = match command {
        Command::Producer(it) => (it.request_id, Some(&it.topic)),
        Command::Subscribe(it) => (it.request_id, Some(&it.topic)),
        Command::TcClientConnectRequest(it) => (it.request_id, None),
        Command::NewTxn(it) => (it.request_id, None),
        Command::AddPartitionToTxn(it) => (it.request_id, None),
        Command::AddSubscriptionToTxn(it) => (it.request_id, None),
        Command::EndTxn(it) => (it.request_id, None),
        _ => return None,
    };
    let topic = match subject {
        Subject::Coordinator(index) => coordinator_topic(index).to_string(),
        _ => topic?.clone(),
    };
    Some(CommandLookupTopic {
        topic,
        request_id,
        ..Default::default()
    })
}

impl Routes {
    /// `frame` holds `command`.
    pub fn route(&mut self, command: &Command, frame: &Bytes) -> Result<Step, Hangup> {
        let Some((subject, is_needed)) = subject(command) else {
            return Ok(Step::Take(HOME));
        };
        // A copy, or each would keep the whole buffer that it was read into.
        let mut kept = || {
            self.waiting_bytes += frame.len() + FRAME_OVERHEAD_BYTES;
            Bytes::copy_from_slice(frame)
        };
        let line = match self.routes.get_mut(&subject) {
            Some(Route::Asking { frames, lasts }) => {
                frames.push(kept());
                *lasts = is_needed;
                return Ok(Step::Wait);
            }
            Some(Route::Line(line)) => *line,
            None => HOME,
        };
        let Some(lookup) = lookup_for(command, subject) else {
            if !is_needed {
                self.routes.remove(&subject);
            }
            return Ok(Step::Take(line));
        };
        let Entry::Vacant(asked) = self.asking.entry(lookup.request_id) else {
            return Err(Hangup::Misbehaved("gave two requests one id"));
        };
        asked.insert(subject);
        let (frames, lasts) = (vec![kept()], is_needed);
        self.routes.insert(subject, Route::Asking { frames, lasts });
        match self.routes.len() > ROUTES_MAX {
            true => Err(Hangup::Misbehaved(
                "has too many producers and consumers on one connection",
            )),
            false => Ok(Step::LookUp(lookup)),
        }
    }

    /// Whether the lookup is ours, and not the client's.
    pub fn has_asked(&self, request_id: u64) -> bool {
        self.asking.contains_key(&request_id)
    }

    /// Gives the frames that waited for this lookup, which are to take `line`.
    pub fn answer(&mut self, request_id: u64, line: usize) -> Vec<Bytes> {
        let subject = self.asking.remove(&request_id).expect("it was asked");
        let Some(Route::Asking { frames, lasts }) = self.routes.remove(&subject) else {
            unreachable!("a route waits for as long as its lookup");
        };
        if lasts {
            self.routes.insert(subject, Route::Line(line));
        }
        self.waiting_bytes -=
            (frames.iter().map(|it| it.len() + FRAME_OVERHEAD_BYTES)).sum::<usize>();
        frames
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }
}

#[cfg(test)]
mod tests {
    use geminga_netproto::pulsar::proto::*;

    use super::*;

    fn route(routes: &mut Routes, command: impl Into<Command>) -> Step {
        let command = command.into();
        routes.route(&command, &command.name().into()).unwrap()
    }

    fn open(producer_id: u64, request_id: u64) -> CommandProducer {
        CommandProducer {
            topic: format!("t{producer_id}"),
            producer_id,
            request_id,
            ..Default::default()
        }
    }

    fn send(producer_id: u64) -> CommandSend {
        CommandSend {
            producer_id,
            ..Default::default()
        }
    }

    fn close(producer_id: u64) -> CommandCloseProducer {
        CommandCloseProducer {
            producer_id,
            ..Default::default()
        }
    }

    fn looked_up(step: Step) -> (String, u64) {
        match step {
            Step::LookUp(lookup) => (lookup.topic, lookup.request_id),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_lookup_holds_up_only_its_own_producer_and_keeps_that_ones_order() {
        let routes = &mut Routes::default();
        assert_eq!(looked_up(route(routes, open(1, 10))), ("t1".into(), 10));
        assert_eq!(routes.answer(10, 2), ["PRODUCER"]);

        route(routes, open(2, 11));
        assert_eq!(route(routes, send(1)), Step::Take(2));
        assert_eq!(route(routes, close(2)), Step::Wait);
        assert!(routes.has_asked(11) && !routes.has_asked(10) && routes.waiting_bytes() > 0);
        assert_eq!(routes.answer(11, 3), ["PRODUCER", "CLOSE_PRODUCER"]);

        // The topic has moved.
        route(routes, open(1, 12));
        routes.answer(12, 4);
        assert_eq!(route(routes, close(1)), Step::Take(4));
        assert_eq!((routes.routes.len(), routes.waiting_bytes()), (0, 0));
    }

    #[test]
    fn a_coordinator_is_looked_up_for_each_request() {
        let routes = &mut Routes::default();
        for request_id in [1, 2] {
            let end = CommandEndTxn {
                request_id,
                txnid_most_bits: Some(7),
                ..Default::default()
            };
            let (topic, _) = looked_up(route(routes, end));
            assert!(topic.ends_with("/transaction_coordinator_assign-partition-7"));
            assert_eq!(routes.answer(request_id, 1), ["END_TXN"]);
        }
    }

    #[test]
    fn one_request_id_cannot_wait_twice() {
        let routes = &mut Routes::default();
        route(routes, open(1, 5));
        assert!(routes.route(&open(2, 5).into(), &Bytes::new()).is_err());
    }
}
