//! The asking end of one connection.

use std::cell::Cell;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use geminga_coord::served::{GroupId, MemberId};
use geminga_netproto::peer::{Broken, Connection, Dialer, Service};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant};

use super::receipts::Receipts;
use super::{Envelope, FRAME_BYTES_MAX, IDLE_MAX, Request, Response, Standing};

/// A node says who it is from memory.
const WHO_TIME_MAX: Duration = Duration::from_secs(2);

/// This node, as its requests name it.
pub(crate) struct Caller {
    pub(crate) id: MemberId,
    pub(crate) address: String,
    dialer: Dialer,
    group: Cell<Option<GroupId>>,
    pub(super) entered: Stop,
    pub(crate) receipts: Receipts,
}

impl Caller {
    pub(crate) fn new(id: MemberId, address: String, dialer: Dialer) -> Rc<Caller> {
        Rc::new(Caller {
            id,
            address,
            dialer,
            group: Cell::new(None),
            entered: Stop::new(),
            receipts: Receipts::default(),
        })
    }

    pub(crate) fn group(&self) -> Option<GroupId> {
        self.group.get()
    }

    /// For good, and only once it is on disk.
    pub(crate) fn enter(&self, group: GroupId) {
        self.group.set(Some(group));
        self.entered.stop();
    }
}

/// Dials when it must. A call that fails or is dropped takes its connection with it.
pub(crate) struct Link {
    caller: Rc<Caller>,
    idle: Option<Idle>,
}

struct Idle {
    connection: Connection,
    address: String,
    since: Instant,
}

impl Link {
    pub(crate) fn new(caller: Rc<Caller>) -> Link {
        Link { caller, idle: None }
    }

    /// `expected` tells the node, whoever it is, that this group has a member at its address.
    pub(crate) async fn ask_who(
        &mut self,
        address: &str,
        expected: Option<MemberId>,
    ) -> Result<Standing, Broken> {
        let call = self.call(address, expected, Request::Who, WHO_TIME_MAX);
        match call.await? {
            Response::Standing(standing) => Ok(standing),
            _ => Err(Broken::Unexpected),
        }
    }

    /// `limit` is for the answer. Dialling has its own.
    pub(super) async fn call(
        &mut self,
        address: &str,
        addressee: Option<MemberId>,
        request: Request,
        limit: Duration,
    ) -> Result<Response, Broken> {
        let caller = &self.caller;
        let is_usable =
            |idle: &Idle| idle.address == address && idle.since.elapsed() < IDLE_MAX / 2;
        let mut connection = match self.idle.take().filter(is_usable) {
            Some(idle) => idle.connection,
            None => caller.dialer.dial(address, Service::Raft).await?,
        };
        connection.set_frame_bytes_max(FRAME_BYTES_MAX);
        let envelope = Envelope {
            group: caller.group(),
            sender: caller.id,
            sender_address: caller.address.clone(),
            addressee,
        };
        connection.send(
            request.encode(&envelope, &mut FlatBufferBuilder::new()),
            &[],
        );
        let exchange = async {
            connection.flush().await?;
            Response::decode(&connection.receive().await?)
        };
        let response = time::timeout(limit, exchange).await;
        let response = response.unwrap_or(Err(Broken::Silent))?;
        connection.release_idle();
        self.idle = Some(Idle {
            connection,
            address: address.to_owned(),
            since: time::now(),
        });
        match response {
            Response::Refused(reason) => Err(Broken::Other(reason)),
            response => Ok(response),
        }
    }

    /// Resolves if the other side closes the connection between two calls, as its death does.
    pub(crate) async fn closed(&mut self) {
        match &mut self.idle {
            Some(idle) => drop(idle.connection.receive().await),
            None => pending().await,
        }
        self.idle = None;
    }
}
