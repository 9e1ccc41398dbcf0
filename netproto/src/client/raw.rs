//! A connection with no behaviour of its own, for handshakes, protocol tests and mock brokers.

use std::future::poll_fn;
use std::io;

use bytes::Bytes;
use geminga_shard::BufferPool;
use geminga_shard::net::{self, Stream};

use super::{ClientError, Login, Route, Tunnel, nominal_budget};
use crate::link::{FrameReader, LinkError, SendQueue};
use crate::pulsar::proto::{CommandConnect, CommandConnected, FeatureFlags};
use crate::pulsar::{self, Command, Frame};
use crate::quic::Dialer;
use crate::tls::{self, Channel, Connector, Failure};

/// Well above any broker's usual limit, since a stored message may predate a lowered one.
const FRAME_BYTES_MAX: usize = 256 << 20;

/// Sends exactly what it is given, answers nothing (not even a ping) and has no time-outs.
pub struct RawConnection {
    address: String,
    pub(super) stream: Channel,
    pub(super) reader: FrameReader,
    queue: SendQueue,
    tunnel: Option<Tunnel>,
}

impl RawConnection {
    /// Dials `host:port` and says nothing.
    pub async fn dial(address: &str) -> Result<Self, ClientError> {
        Self::dial_with(address, None, BufferPool::new(nominal_budget())).await
    }

    /// Takes over a socket, such as one that a mock broker has accepted.
    pub fn from_stream(stream: impl Into<Channel>) -> Self {
        let buffers = BufferPool::new(nominal_budget());
        Self::assemble("the peer", stream.into(), buffers)
    }

    pub(super) async fn dial_with(
        address: &str,
        tls: Option<&Connector>,
        buffers: BufferPool,
    ) -> Result<Self, ClientError> {
        let failed = |error: io::Error| ClientError::Connect {
            address: address.to_owned(),
            reason: error.to_string(),
        };
        let mut last_error = io::Error::other("the host has no address");
        for candidate in net::resolve(address).await.map_err(failed)? {
            match Stream::connect(candidate).await {
                Ok(stream) => {
                    let channel = match tls {
                        Some(tls) => secure(stream, address, tls, &buffers).await?,
                        None => stream.into(),
                    };
                    return Ok(Self::assemble(address, channel, buffers));
                }
                Err(error) => last_error = error,
            }
        }
        Err(failed(last_error))
    }

    pub(super) async fn open_stream(
        address: &str,
        dialer: &Dialer,
        buffers: BufferPool,
    ) -> Result<Self, ClientError> {
        match dialer.open(address).await {
            Ok(stream) => Ok(Self::assemble(address, stream.into(), buffers)),
            Err(error) if Failure::within(&error).is_some() => Err(tls_failure(address, error)),
            Err(error) => Err(ClientError::Connect {
                address: address.to_owned(),
                reason: error.to_string(),
            }),
        }
    }

    pub(super) async fn dig(
        route: &Route,
        tunnel: &Tunnel,
        buffers: BufferPool,
    ) -> Result<Self, ClientError> {
        let address = route.logical.as_ref().unwrap_or(&route.dial);
        let dug = (tunnel.dig)(route.logical.clone()).await;
        let channel = dug.map_err(|reason| ClientError::Connect {
            address: address.clone(),
            reason,
        })?;
        Ok(Self {
            tunnel: Some(tunnel.clone()),
            ..Self::assemble(address, channel.bind(&buffers), buffers)
        })
    }

    fn assemble(address: &str, stream: Channel, buffers: BufferPool) -> Self {
        Self {
            address: address.to_owned(),
            stream,
            reader: FrameReader::new(buffers.clone(), nominal_budget(), FRAME_BYTES_MAX),
            queue: SendQueue::new(buffers),
            tunnel: None,
        }
    }

    /// Sends CONNECT, naming a logical broker (`host:port`) if one is given, and awaits the answer.
    pub async fn handshake(
        &mut self,
        logical: Option<&str>,
    ) -> Result<CommandConnected, ClientError> {
        self.log_in(logical, None).await
    }

    /// A [`handshake`](Self::handshake) with credentials, which it promises to renew if asked.
    pub async fn log_in(
        &mut self,
        logical: Option<&str>,
        login: Option<&Login>,
    ) -> Result<CommandConnected, ClientError> {
        self.greet(logical, login, FeatureFlags::default()).await
    }

    /// A [`log_in`](Self::log_in) that also claims `features`.
    pub async fn greet(
        &mut self,
        logical: Option<&str>,
        login: Option<&Login>,
        mut features: FeatureFlags,
    ) -> Result<CommandConnected, ClientError> {
        features.supports_auth_refresh = login.map(|_| true);
        let shown = login.map(Login::auth_data).transpose()?.unwrap_or_default();
        let tunnel = self.tunnel.take();
        self.send(CommandConnect {
            client_address: tunnel.as_ref().map(|it| it.client_address.to_string()),
            client_certificate: tunnel.and_then(|it| it.client_certificate),
            auth_method_name: shown.auth_method_name,
            auth_data: shown.auth_data,
            feature_flags: Some(features).filter(|it| *it != FeatureFlags::default()),
            client_version: concat!("Geminga-", env!("CARGO_PKG_VERSION")).to_owned(),
            protocol_version: Some(crate::pulsar::PROTOCOL_VERSION),
            proxy_to_broker_url: logical.map(str::to_owned),
            ..CommandConnect::default()
        })
        .await?;
        match self.receive().await?.command {
            Command::Connected(connected) => Ok(connected),
            Command::Error(error) => Err(ClientError::refused(error.error(), &error.message)),
            other => Err(ClientError::unexpected(&other)),
        }
    }

    pub async fn send(&mut self, command: impl Into<Command>) -> Result<(), ClientError> {
        pulsar::encode(&mut self.queue, command);
        self.flush().await
    }

    /// Sends a SEND or a MESSAGE. [`pulsar::message::build`] makes a payload.
    pub async fn send_with_payload(
        &mut self,
        command: impl Into<Command>,
        payload: &Bytes,
    ) -> Result<(), ClientError> {
        pulsar::encode_with_payload(&mut self.queue, command, payload);
        self.flush().await
    }

    /// Sends bytes as they are, with no framing.
    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), ClientError> {
        self.queue.push_slice(bytes);
        self.flush().await
    }

    /// For gathering several frames into the next [`flush`](Self::flush).
    pub fn queue(&mut self) -> &mut SendQueue {
        &mut self.queue
    }

    pub async fn flush(&mut self) -> Result<(), ClientError> {
        let flushed = poll_fn(|cx| self.queue.poll_flush(cx, &self.stream)).await;
        flushed.map_err(|error| match Failure::within(&error) {
            Some(failure) => tls_failure(&self.address, failure),
            None => self.disconnected(error),
        })
    }

    /// The next frame. Dropping this future, as a time-out does, loses nothing.
    pub async fn receive(&mut self) -> Result<Frame, ClientError> {
        loop {
            if let Some(frame) = self.buffered_frame()? {
                return Ok(frame);
            }
            let filled = poll_fn(|cx| self.reader.poll_fill(cx, &self.stream)).await;
            filled.map_err(|error| match &error {
                // A server refuses a client's certificate after that client's handshake has ended.
                LinkError::Io(cause) if Failure::within(cause).is_some() => {
                    tls_failure(&self.address, cause)
                }
                _ => self.disconnected(error),
            })?;
        }
    }

    #[inline]
    pub(super) fn buffered_frame(&mut self) -> Result<Option<Frame>, ClientError> {
        match self.reader.next_frame() {
            Ok(Some(frame)) => pulsar::decode(&frame)
                .map(Some)
                .map_err(|error| ClientError::Protocol(error.to_string())),
            Ok(None) => Ok(None),
            Err(error) if tls::was_read_as_frame(&error) => Err(tls_failure(
                &self.address,
                "this port wants it, so use pulsar+ssl://",
            )),
            Err(error) => Err(ClientError::Protocol(error.to_string())),
        }
    }

    pub(super) fn disconnected(&self, reason: impl ToString) -> ClientError {
        ClientError::Disconnected {
            address: self.address.clone(),
            reason: reason.to_string(),
        }
    }
}

async fn secure(
    stream: Stream,
    address: &str,
    tls: &Connector,
    buffers: &BufferPool,
) -> Result<Channel, ClientError> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let secured = tls.connect(stream, host, buffers).await;
    secured
        .map(Channel::from)
        .map_err(|error| tls_failure(address, error))
}

fn tls_failure(address: &str, reason: impl ToString) -> ClientError {
    ClientError::Tls {
        address: address.to_owned(),
        reason: reason.to_string(),
    }
}
