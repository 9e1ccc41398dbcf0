//! A new session: finds the store under its path, or lays one out if the path is empty.

use std::time::Duration;

use bytes::Bytes;
use zookeeper_client::{Acls, Client, CreateMode, Error};

use super::Config;
use super::connection::{Connection, Operation};
use super::index;
use super::layout::{self, CLOCK, INDEX, Id, KEYS, LAYOUT, LEASED, LEASES, PARTS, STAGED};
use crate::RecordError;

/// Only says how soon a server forgets a client that has gone. Servers may shorten it.
const SESSION_TIME_OUT: Duration = Duration::from_secs(20);

pub(super) enum Unfit {
    ForNow(String),
    /// Final at a node's start. Later, a password may be in the middle of its change.
    Denied(String),
    ForGood(String),
}

impl From<Error> for Unfit {
    fn from(error: Error) -> Self {
        match error {
            Error::NoAuth | Error::AuthFailed => Self::Denied(
                "it denies access to the store's path: check zookeeper.user and \
                 zookeeper.password_file"
                    .into(),
            ),
            Error::Unimplemented => Self::ForGood("it is older than 3.6: upgrade it".into()),
            Error::NoHosts => Self::ForNow("it is down, or has no quorum".into()),
            other => Self::ForNow(other.to_string()),
        }
    }
}

/// Returns the session and the id of the store. `known` is the one that this process has used.
pub(super) async fn open(
    address: &str,
    path: &str,
    config: &Config,
    known: Option<Id>,
) -> Result<(Connection, Id), Unfit> {
    let credentials = config.credentials();
    let credentials = credentials.map_err(|error| Unfit::Denied(error.to_string()))?;
    let mut connector = Client::connector().with_fail_eagerly();
    let mut acls = Acls::anyone_all();
    if let Some(credentials) = &credentials {
        connector = connector.with_auth("digest", credentials.as_bytes());
        acls = Acls::creator_all();
    }
    let connector = connector.with_session_timeout(SESSION_TIME_OUT);
    let outside = connector.connect(address).await?;
    // Release 3.6 brought this request, along with recursive watches.
    let mut reader = outside.new_multi_reader();
    reader.add_get_data(path)?;
    reader.commit().await?;
    outside.sync("/").await?;

    let inside = outside.clone().chroot(path);
    let inside = inside.map_err(|_| Unfit::ForGood(format!("{path} is not a path")))?;
    let connection = Connection::new(inside.clone(), address.to_owned(), acls);
    let names = match outside.list_children(path).await {
        Err(Error::NoNode) => Vec::new(),
        listed => listed?,
    };
    let replaced = || {
        Unfit::ForGood(format!(
            "{path} no longer holds the store that this process has used"
        ))
    };
    if names.is_empty() {
        if known.is_some() {
            return Err(replaced());
        }
        make_path(&outside, path, acls).await?;
        // An operator may have made it, and rights to create and delete are the parent's.
        if credentials.is_some() && is_open(&outside, path).await? {
            outside.set_acl(path, &acls, None).await?;
        }
        lay_out(&connection).await?;
    }

    let foreign = || {
        Unfit::ForGood(format!(
            "{path} holds another program's nodes: give Geminga a path of its own, as in \
             zk://HOST:PORT/geminga"
        ))
    };
    let id = match inside.get_data(LAYOUT).await {
        Err(Error::NoNode) => return Err(foreign()),
        read => match layout::decode_layout(&read?.0) {
            Ok(id) => id,
            Err(RecordError::Damaged { .. }) => return Err(foreign()),
            Err(too_new) => return Err(Unfit::ForGood(too_new.to_string())),
        },
    };
    if known.is_some_and(|known| known != id) {
        return Err(replaced());
    }
    if credentials.is_some() && (is_open(&outside, path).await? || is_open(&inside, LAYOUT).await?)
    {
        return Err(Unfit::Denied(format!(
            "{path} is open to everybody, so zookeeper.user would protect only what is written \
             from now on: restrict it first, with `setAcl -R`"
        )));
    }
    Ok((connection, id))
}

async fn is_open(client: &Client, path: &str) -> Result<bool, Error> {
    let (granted, _) = client.get_acl(path).await?;
    Ok(granted.iter().any(|acl| acl.scheme() == "world"))
}

/// The nodes above the store's stay open, since others may share them.
async fn make_path(outside: &Client, path: &str, acls: Acls<'_>) -> Result<(), Error> {
    let above = path.match_indices('/').skip(1);
    let mut nodes: Vec<_> = Vec::new();
    nodes.extend(above.map(|(slash, _)| (&path[..slash], Acls::anyone_all())));
    nodes.push((path, acls));
    for (node, acls) in nodes {
        // One who may not create a node is told so even if it exists.
        if outside.check_stat(node).await?.is_none() {
            let options = CreateMode::Persistent.with_acls(acls);
            match outside.create(node, &[], &options).await {
                Ok(_) | Err(Error::NodeExists) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// If this is refused, another client has been quicker.
async fn lay_out(connection: &Connection) -> Result<(), Unfit> {
    let top = Id::draw();
    let fixed = [CLOCK, KEYS, INDEX, PARTS, STAGED, LEASES, LEASED].map(String::from);
    let empty = fixed.into_iter().chain(layout::buckets(PARTS));
    let mut operations = vec![Operation::Create(LAYOUT.into(), layout::encode_layout(top))];
    operations.extend(empty.map(|path| Operation::Create(path, Bytes::new())));
    operations.extend(index::plant(top));
    connection.send(&operations).await?;
    Ok(())
}
