//! A leader so busy that there is a new change whenever a connection gets its turn. No real group
//! is, in a simulation, where work takes no time.

use std::net::SocketAddr;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, pending, ready};
use geminga_coord::served::{
    self, Changes, MemberId, Replica, Reply, Report, State, Write, WriteId, Written,
};
use geminga_coord::{LeaseId, Revision, Versioned};
use geminga_netproto::peer::{Connection, Desk, Service};
use geminga_shard::sim::{self, Host};
use geminga_shard::sync::Stop;
use geminga_shard::{BufferPool, Shards, time};

use super::rig::{SECOND, client, listen, pool};

struct Busy(BufferPool);

impl Desk for Busy {
    fn pool(&self) -> &BufferPool {
        &self.0
    }

    fn serves(&self, _: &Service) -> bool {
        true
    }

    fn serve(&self, _: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        served::serve(Rc::new(Busy(pool())), connection, Stop::new()).boxed_local()
    }
}

impl Replica for Busy {
    fn report(&self) -> Report {
        Report {
            state: State::Leader,
            term: 1,
            ..Report::default()
        }
    }

    fn changes(&self, after: Revision) -> Reply<'_, Option<Changes>> {
        let (keys, through) = (Vec::new(), Revision(after.0 + 1));
        Box::pin(ready(Ok(Some(Changes { keys, through }))))
    }

    fn revision(&self) -> Reply<'_, Revision> {
        Box::pin(ready(Ok(Revision::NONE)))
    }

    fn get(&self, _: String) -> Reply<'_, Option<Versioned>> {
        Box::pin(ready(Ok(None)))
    }

    fn list(&self, _: String, _: String, _: usize) -> Reply<'_, Vec<(String, Versioned)>> {
        Box::pin(pending())
    }

    fn write(&self, _: WriteId, _: Write) -> Reply<'_, Written> {
        Box::pin(pending())
    }

    fn renew(&self, _: LeaseId) -> Reply<'_, bool> {
        Box::pin(pending())
    }

    fn add(&self, _: String) -> Reply<'_, ()> {
        Box::pin(pending())
    }

    fn remove(&self, _: MemberId) -> Reply<'_, ()> {
        Box::pin(pending())
    }
}

#[test]
fn endless_changes_hold_up_no_request_or_response() {
    sim::run(1, async {
        let (address, desk) = (SocketAddr::new(Host::current().ip(), 3181), Busy(pool()));
        listen(address, Shards::simulated(1), Rc::new(desk), Stop::new());
        let store = client("test", vec![address.to_string()]).metadata();
        let served = async {
            let _watch = store.watch("/").await?;
            store.get("/a").await
        };
        assert_eq!(time::timeout(SECOND / 10, served).await, Ok(Ok(None)));
    });
}
