//! The side that opens a connection.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use geminga_shard::BufferPool;
use geminga_shard::net::{self, Stream};
use geminga_shard::time::timeout;

use super::error::unanswered;
use super::handshake::{Answer, Hello, TEXT_BYTES_MAX};
use super::quic::Connector;
use super::{
    Connection, Credentials, HANDSHAKE_TIME_MAX, Identity, PeerError, Service, Transport, VERSIONS,
};
use crate::host;

/// How many of a name's addresses are tried.
const ADDRESSES_MAX: usize = 8;

/// Opens connections for the shard that made it.
#[derive(Clone)]
pub struct Dialer {
    identity: Identity,
    versions: RangeInclusive<u16>,
    carrier: Carrier,
    pool: BufferPool,
}

/// A [`Transport`], with what one shard keeps for it.
#[derive(Clone)]
enum Carrier {
    Tcp,
    Tls(Credentials),
    Quic(Rc<Connector>),
}

impl Dialer {
    pub fn new(identity: Identity, transport: Transport, pool: BufferPool) -> Dialer {
        Dialer {
            identity,
            versions: VERSIONS,
            carrier: match transport {
                Transport::Tcp => Carrier::Tcp,
                Transport::Tls(credentials) => Carrier::Tls(credentials),
                Transport::Quic(quic) => Carrier::Quic(Rc::new(Connector::new(quic.credentials))),
            },
            pool,
        }
    }

    /// Offers these versions in place of [`VERSIONS`], as another release would.
    pub fn offering(self, versions: RangeInclusive<u16>) -> Dialer {
        Dialer { versions, ..self }
    }

    /// Connects to the peer port at `address`, which is `host:port`. It makes one attempt, of at
    /// most [`HANDSHAKE_TIME_MAX`].
    pub async fn dial(&self, address: &str, service: Service) -> Result<Connection, PeerError> {
        if self.identity.cluster_name.len() > TEXT_BYTES_MAX {
            let message = format!("the cluster's name is longer than {TEXT_BYTES_MAX} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message).into());
        }
        let hello = Hello {
            versions: self.versions.clone(),
            identity: self.identity.clone(),
            service: Some(service),
        };
        timeout(HANDSHAKE_TIME_MAX, self.shake_hands(address, &hello))
            .await
            .unwrap_or(Err(PeerError::TimedOut))
    }

    async fn shake_hands(&self, address: &str, hello: &Hello) -> Result<Connection, PeerError> {
        let mut connection = self.connect_to_any(address).await?;
        let mut answer = ask(&mut connection, hello).await?;
        if let Answer::Redirect { port } = answer {
            let target = SocketAddr::new(connection.peer_addr().ip(), port);
            connection = self.connect(target, address).await?;
            answer = ask(&mut connection, hello).await?;
        }
        match answer {
            Answer::Welcome { version } if self.versions.contains(&version) => {
                connection.establish(version);
                Ok(connection)
            }
            Answer::Welcome { version } => Err(PeerError::Protocol(format!(
                "it chose version {version}, which was not offered"
            ))),
            Answer::Redirect { .. } => Err(PeerError::Protocol("it redirected twice".into())),
            Answer::Refused { kind, reason } => Err(PeerError::Refused { kind, reason }),
        }
    }

    /// Tries a name's addresses all at once, since one that stays silent would use up the time.
    async fn connect_to_any(&self, address: &str) -> Result<Connection, PeerError> {
        let targets = net::resolve(address).await?.into_iter().take(ADDRESSES_MAX);
        let mut attempts: FuturesUnordered<_> = targets
            .map(|target| self.connect(target, address))
            .collect();
        let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Err(PeerError::Io(error)) => failure = error,
                answered => return answered,
            }
        }
        Err(failure.into())
    }

    /// `target` is one of the addresses that `address` stands for, or a port beside it.
    async fn connect(&self, target: SocketAddr, address: &str) -> Result<Connection, PeerError> {
        let (host, pool) = (host::of(address), &self.pool);
        let tcp = async |name| {
            Stream::connect(target)
                .await
                .map_err(|error| unanswered(error, name))
        };
        Ok(match &self.carrier {
            Carrier::Tcp => Connection::new(tcp("tcp").await?, target, pool),
            Carrier::Tls(credentials) => {
                let connector = credentials.connector();
                Connection::new(
                    connector.connect(tcp("tls").await?, host, pool).await?,
                    target,
                    pool,
                )
            }
            Carrier::Quic(quic) => {
                let stream = quic.connect(target, host).await;
                Connection::new(
                    stream.map_err(|error| unanswered(error, "quic"))?,
                    target,
                    pool,
                )
            }
        })
    }
}

async fn ask(connection: &mut Connection, hello: &Hello) -> Result<Answer, PeerError> {
    connection.send(&hello.encode(), &[]);
    connection.flush().await?;
    Answer::decode(&connection.receive().await?)
}
