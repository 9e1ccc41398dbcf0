//! A blocking socket that writes whatever it is given, for clients that break the rules.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use geminga_netproto::link::SendQueue;
use geminga_netproto::pulsar::proto::{CommandConnect, CommandProducer, CommandSubscribe};
use geminga_netproto::pulsar::{self, Command};
use geminga_shard::{Budget, BufferPool};

use super::PATIENCE;

pub fn encode(command: impl Into<Command>) -> Vec<u8> {
    encode_with_payload(command, &Bytes::new())
}

pub fn encode_with_payload(command: impl Into<Command>, payload: &Bytes) -> Vec<u8> {
    let mut queue = SendQueue::new(BufferPool::new(Budget::new(1 << 30)));
    pulsar::encode_with_payload(&mut queue, command, payload);
    queue.take().concat()
}

/// Its producer and its consumer both have id 0.
pub struct Socket<S = TcpStream>(pub S);

impl Socket {
    pub fn dial(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    pub fn connect(address: SocketAddr) -> Self {
        let mut socket = Self::dial(address);
        socket.write(&encode(CommandConnect {
            client_version: "test".to_owned(),
            protocol_version: Some(21),
            ..CommandConnect::default()
        }));
        let reply = socket.receive();
        assert!(matches!(reply, Command::Connected(_)), "{reply:?}");
        socket
    }

    /// Discards what the server sends until it hangs up.
    pub fn await_close(mut self) {
        if let Err(error) = io::copy(&mut self.0, &mut io::sink()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "it stays open");
        }
    }

    /// Hangs up with a reset, which leaves no port in TIME_WAIT.
    pub fn reset(self) {
        rustix::net::sockopt::set_socket_linger(&self.0, Some(Duration::ZERO)).unwrap();
    }
}

impl<S: Read + Write> Socket<S> {
    pub fn open_producer(&mut self, topic: &str) {
        self.write(&encode(CommandProducer {
            topic: topic.to_owned(),
            ..CommandProducer::default()
        }));
        let reply = self.receive();
        assert!(matches!(reply, Command::ProducerSuccess(_)), "{reply:?}");
    }

    pub fn subscribe(&mut self, subscribe: CommandSubscribe) {
        self.write(&encode(subscribe));
        let reply = self.receive();
        assert!(matches!(reply, Command::Success(_)), "{reply:?}");
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    /// The next command other than a ping.
    pub fn receive(&mut self) -> Command {
        self.try_receive().unwrap()
    }

    pub fn try_receive(&mut self) -> io::Result<Command> {
        loop {
            let mut size = [0; 4];
            self.0.read_exact(&mut size)?;
            let mut frame = vec![0; u32::from_be_bytes(size) as usize];
            self.0.read_exact(&mut frame)?;
            match pulsar::decode(&frame.into()).unwrap().command {
                Command::Ping(_) => {}
                command => return Ok(command),
            }
        }
    }
}
