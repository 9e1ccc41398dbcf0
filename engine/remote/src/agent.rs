//! ureq over the TLS that the rest of Geminga uses, so that both ports trust the same files.

use std::io::{Read, Write};

use geminga_netproto::tls;
use rustls::{ClientConnection, StreamOwned};
use ureq::config::ConfigBuilder;
use ureq::typestate::AgentScope;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, TcpConnector,
    Transport, TransportAdapter,
};
use ureq::{Agent, Error};

/// It uses no proxy, follows no redirect and takes no status for an error. Without `tls` it refuses
/// `https://`.
pub fn agent(config: ConfigBuilder<AgentScope>, tls: Option<tls::Connector>) -> Agent {
    let config = config.proxy(None).max_redirects(0);
    let connector = ().chain(TcpConnector::default()).chain(Securing(tls));
    Agent::with_parts(
        config.http_status_as_error(false).build(),
        connector,
        DefaultResolver::default(),
    )
}

#[derive(Debug)]
struct Securing(Option<tls::Connector>);

impl<In: Transport> Connector<In> for Securing {
    type Out = Either<In, Secured>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        socket: Option<In>,
    ) -> Result<Option<Self::Out>, Error> {
        let socket = match socket {
            Some(socket) if details.needs_tls() => socket,
            plain => return Ok(plain.map(Either::A)),
        };
        let config = self.0.as_ref().ok_or(Error::TlsRequired)?.config();
        let name = tls::Connector::server_name(details.uri.host().unwrap_or_default())?;
        let mut session = ClientConnection::new(config, name).map_err(std::io::Error::other)?;
        let mut socket = TransportAdapter::new(socket.boxed(), details.current_time.clone());
        socket.set_timeout(details.timeout);
        session.complete_io(&mut socket)?;
        Ok(Some(Either::B(Secured {
            stream: StreamOwned::new(session, socket),
            buffers: LazyBuffers::new(
                details.config.input_buffer_size(),
                details.config.output_buffer_size(),
            ),
        })))
    }
}

struct Secured {
    stream: StreamOwned<ClientConnection, TransportAdapter>,
    buffers: LazyBuffers,
}

impl std::fmt::Debug for Secured {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secured")
    }
}

impl Transport for Secured {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, bytes: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        Ok(self.stream.write_all(&self.buffers.output()[..bytes])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let bytes = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(bytes);
        Ok(bytes > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
