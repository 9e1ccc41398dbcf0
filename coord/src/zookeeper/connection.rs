//! One session with one server: requests within ZooKeeper's limits, each with a time-out.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::try_join_all;
use geminga_shard::sync::Stop;
use tokio::time::{sleep, timeout};
use zookeeper_client::{
    Acls, AddWatchMode, Client, CreateMode, Error, MultiReadResult, MultiWriteError,
    MultiWriteResult, PersistentWatcher, Stat,
};

use super::Result;
use crate::metadata::REMOTE_TIME_OUT;
use crate::{MetadataError, Revision};

/// Below the default of `jute.maxbuffer`, above which a server just closes the connection.
const REQUEST_BYTES_MAX: usize = 1_000_000;

/// More than the protocol adds to one operation.
const OVERHEAD_BYTES: usize = 64;

/// About the most that a node holds, unless it is a part. A batch of them is well under 1 MiB.
pub(super) const NODE_BYTES_MAX: usize = 16 << 10;
const NODES_PER_READ: usize = 48;

/// How long requests that are under way may still take once their server is given up.
const LAST_CHANCE: Duration = Duration::from_secs(1);

pub(super) const SILENT: &str = "it does not answer";

/// In place of a node's version.
pub(super) const ANY: i32 = -1;

pub(super) enum Operation {
    Check(String, i32),
    Create(String, Bytes),
    Set(String, Bytes, i32),
    Delete(String, i32),
}

impl Operation {
    fn path_and_data(&self) -> (&str, &[u8]) {
        match self {
            Self::Check(path, _) | Self::Delete(path, _) => (path, &[]),
            Self::Create(path, data) | Self::Set(path, data, _) => (path, data),
        }
    }
}

#[derive(PartialEq)]
pub(super) enum Written {
    /// ZooKeeper tells the revision only if some operation was a `Set`.
    At(Revision),
    /// Nothing was written, since a node was not as expected. It says which, and how.
    Refused(String),
}

impl Written {
    pub(super) fn is_done(&self) -> bool {
        matches!(self, Self::At(_))
    }
}

pub(super) struct Node {
    pub(super) data: Vec<u8>,
    pub(super) stat: Stat,
}

pub(super) struct Connection {
    /// Its paths are relative to the store's.
    client: Client,
    address: String,
    acls: Acls<'static>,
    /// Fired by the first failure. Then the search for a server begins again.
    pub(super) given_up: Stop,
}

impl Connection {
    pub(super) fn new(client: Client, address: String, acls: Acls<'static>) -> Self {
        let (given_up, mut state) = (Stop::new(), client.state_watcher());
        let lost = given_up.clone();
        // The client would hold requests back while it tried this one server again.
        tokio::spawn(async move {
            tokio::select! {
                _ = state.changed() => lost.stop(),
                () = lost.wait() => {}
            }
        });
        Self {
            client,
            address,
            acls,
            given_up,
        }
    }

    /// The nodes are not read at one moment.
    pub(super) async fn read(&self, paths: &[String]) -> Result<Vec<Option<Node>>> {
        let batches = paths.chunks(NODES_PER_READ);
        let batches = try_join_all(batches.map(|batch| self.look(batch, &[]))).await?;
        Ok(batches.into_iter().flat_map(|(nodes, _)| nodes).collect())
    }

    pub(super) async fn node(&self, path: String) -> Result<Option<Node>> {
        Ok(self.look(&[path], &[]).await?.0.pop().flatten())
    }

    pub(super) async fn children(&self, path: String) -> Result<Option<Vec<String>>> {
        Ok(self.look(&[], &[path]).await?.1.pop().flatten())
    }

    /// Some nodes, and the children of some, at one moment.
    pub(super) async fn look(
        &self,
        nodes: &[String],
        parents: &[String],
    ) -> Result<(Vec<Option<Node>>, Vec<Option<Vec<String>>>)> {
        let reading = async {
            let mut reader = self.client.new_multi_reader();
            for path in nodes {
                reader.add_get_data(path)?;
            }
            for path in parents {
                reader.add_get_children(path)?;
            }
            let (mut found, mut listed) = (Vec::new(), Vec::new());
            for result in reader.commit().await? {
                match result {
                    MultiReadResult::Data { data, stat } => found.push(Some(Node { data, stat })),
                    MultiReadResult::Children { children } => listed.push(Some(children)),
                    MultiReadResult::Error { err } if err != Error::NoNode => return Err(err),
                    _ if found.len() < nodes.len() => found.push(None),
                    _ => listed.push(None),
                }
            }
            match (found.len(), listed.len()) == (nodes.len(), parents.len()) {
                true => Ok((found, listed)),
                false => Err(misfit()),
            }
        };
        self.ask(REMOTE_TIME_OUT, reading).await
    }

    /// All of `operations` or none. Either way the request has passed through a quorum.
    pub(super) async fn write(&self, operations: &[Operation]) -> Result<Written> {
        self.write_within(REMOTE_TIME_OUT, operations).await
    }

    pub(super) async fn write_within(
        &self,
        limit: Duration,
        operations: &[Operation],
    ) -> Result<Written> {
        let each = OVERHEAD_BYTES + self.client.path().len();
        let sizes = operations.iter().map(Operation::path_and_data);
        let bytes: usize = sizes
            .map(|(path, data)| each + path.len() + data.len())
            .sum();
        if bytes > REQUEST_BYTES_MAX {
            return Err(MetadataError::Invalid(format!(
                "its keys take {bytes} bytes in a request to ZooKeeper, where \
                 {REQUEST_BYTES_MAX} fit"
            )));
        }
        self.ask(limit, self.send(operations)).await
    }

    /// With no time-out, and no check of the size.
    pub(super) async fn send(&self, operations: &[Operation]) -> Result<Written, Error> {
        let mut writer = self.client.new_multi_writer();
        let persistent = CreateMode::Persistent.with_acls(self.acls);
        for operation in operations {
            match operation {
                Operation::Check(path, version) => writer.add_check_version(path, *version),
                Operation::Create(path, data) => writer.add_create(path, data, &persistent),
                Operation::Set(path, data, version) => {
                    writer.add_set_data(path, data, Some(*version))
                }
                Operation::Delete(path, version) => writer.add_delete(path, Some(*version)),
            }?;
        }
        match writer.commit().await {
            Ok(results) if results.len() != operations.len() => Err(misfit()),
            Ok(results) => {
                let revision = results.iter().find_map(|result| match result {
                    MultiWriteResult::SetData { stat } => Some(revision_of(stat)),
                    _ => None,
                });
                Ok(Written::At(revision.unwrap_or(Revision::NONE)))
            }
            Err(MultiWriteError::OperationFailed {
                index,
                source:
                    why @ (Error::NoNode | Error::NodeExists | Error::BadVersion | Error::NotEmpty),
            }) => {
                let path = operations.get(index).map(|it| it.path_and_data().0);
                let (root, path) = (self.client.path(), path.unwrap_or_default());
                Ok(Written::Refused(format!("{root}{path}: {why}")))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) async fn watch_below(&self, path: &str) -> Result<PersistentWatcher> {
        let mode = AddWatchMode::PersistentRecursive;
        let watching = async { self.client.watch(path, mode).await };
        self.ask(REMOTE_TIME_OUT, watching).await
    }

    /// `request` sends nothing until it is polled.
    async fn ask<T>(
        &self,
        limit: Duration,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T> {
        let reason = if self.given_up.is_stopped() {
            Error::ConnectionLoss.to_string()
        } else {
            let abandoned = self.given_up.wait().then(|()| sleep(LAST_CHANCE));
            tokio::select! {
                biased;
                answer = request => match answer {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error.to_string(),
                },
                _ = timeout(limit, abandoned) => SILENT.to_owned(),
            }
        };
        self.given_up.stop();
        Err(MetadataError::Unavailable(blame(&self.address, &reason)))
    }

    /// For when a node that is never deleted turns out to be missing.
    pub(super) fn store_is_gone(&self) -> MetadataError {
        self.given_up.stop();
        let reason = format!("the store at {} has been deleted", self.client.path());
        MetadataError::Failed(blame(&self.address, &reason))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.given_up.stop();
    }
}

fn misfit() -> Error {
    Error::UnexpectedError("a reply does not fit its request".into())
}

pub(super) fn blame(address: &str, reason: &str) -> String {
    format!("ZooKeeper at {address}: {reason}")
}

pub(super) fn revision_of(stat: &Stat) -> Revision {
    Revision(stat.mzxid as u64)
}
