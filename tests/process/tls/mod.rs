//! TLS for clients on both ports, and between nodes.

mod cluster;
mod proxy;
mod quic;
mod standalone;

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use geminga_netproto::client::{
    Client, ClientConfig, ClientError, ConsumerOptions, Login, Outgoing, ProducerOptions,
};
use geminga_netproto::pulsar::Command;
use geminga_netproto::pulsar::proto::{
    CommandConnect, CommandLookupTopic, CommandLookupTopicResponse,
};
use geminga_netproto::tls::Connector;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;

use crate::support::{PATIENCE, Process, Socket, encode, eventually, patiently, run};

type Secure = StreamOwned<ClientConnection, std::net::TcpStream>;

/// The address in a URL.
fn address(url: &str) -> SocketAddr {
    url.split('/').nth(2).unwrap().parse().unwrap()
}

/// The handshake comes with the first write.
fn dial(connector: &Connector, address: SocketAddr) -> Secure {
    let name = Connector::server_name(&address.ip().to_string()).unwrap();
    StreamOwned::new(
        ClientConnection::new(connector.config(), name).unwrap(),
        Socket::dial(address).0,
    )
}

/// Sends `connect`, and waits for the first answer.
fn greet(
    connector: &Connector,
    address: SocketAddr,
    connect: CommandConnect,
) -> io::Result<Socket<Secure>> {
    let mut socket = Socket(dial(connector, address));
    socket.0.write_all(&encode(connect))?;
    match socket.try_receive()? {
        Command::Connected(_) => Ok(socket),
        other => Err(io::Error::other(format!("{other:?}"))),
    }
}

fn look_up(socket: &mut Socket<Secure>, topic: &str) -> CommandLookupTopicResponse {
    socket.write(&encode(CommandLookupTopic {
        topic: topic.to_owned(),
        ..Default::default()
    }));
    match socket.receive() {
        Command::LookupTopicResponse(response) => response,
        other => panic!("{other:?}"),
    }
}

fn secure_client(url: &str, connector: &Connector, login: Option<Login>) -> Client {
    let config = ClientConfig {
        connect_timeout: PATIENCE,
        operation_timeout: PATIENCE,
        login,
        tls: Some(connector.clone()),
        ..ClientConfig::default()
    };
    Client::new(url, config).unwrap()
}

fn round_trip(
    address: SocketAddr,
    connector: &Connector,
    login: Login,
    topic: &str,
) -> Result<(), ClientError> {
    round_trip_at(&format!("pulsar+ssl://{address}"), connector, login, topic)
}

/// Sends messages from one byte to several records and socket buffers long, and reads them back.
fn round_trip_at(
    url: &str,
    connector: &Connector,
    login: Login,
    topic: &str,
) -> Result<(), ClientError> {
    run(async {
        let client = secure_client(url, connector, Some(login));
        let consumer = client.subscribe(topic, ConsumerOptions::new("s")).await?;
        let producer = client.producer(topic, ProducerOptions::default()).await?;
        for bytes in [1, 16 << 10, 3 << 20] {
            let payload = Vec::from_iter((0..bytes).map(|index| (index % 251) as u8));
            producer.publish(&Outgoing::new(payload.clone())).await?;
            assert!(patiently("a message", consumer.receive()).await?.payload == payload);
        }
        client.close().await;
        Ok(())
    })
}

struct Answer {
    status: u16,
    location: Option<String>,
    body: String,
}

#[derive(Clone)]
struct Https {
    connector: Connector,
    token: Option<String>,
}

impl Https {
    fn send(&self, method: &str, url: &str, body: &str) -> io::Result<Answer> {
        assert!(url.starts_with("https://"), "{url}");
        let (host, path) = (address(url), url.splitn(4, '/').last().unwrap());
        let token = self
            .token
            .iter()
            .map(|it| format!("Authorization: Bearer {it}\r\n"));
        let request = format!(
            "{method} /{path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n{}\r\n{body}",
            body.len(),
            String::from_iter(token),
        );
        let (mut stream, mut answer) = (dial(&self.connector, host), String::new());
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        Ok(Answer {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            location: head
                .lines()
                .find_map(|line| Some(line.strip_prefix("location: ")?.into())),
            body: body.into(),
        })
    }

    /// Follows redirects.
    fn json(&self, url: &str) -> Value {
        let answer = self.send("GET", url, "").unwrap();
        if let Some(location) = answer.location {
            return self.json(&location);
        }
        assert_eq!(answer.status, 200, "{url}: {}", answer.body);
        serde_json::from_str(&answer.body).unwrap()
    }
}

fn lines_with(process: &Process, text: &str) -> Vec<String> {
    process
        .log()
        .into_iter()
        .filter(|line| line.contains(text))
        .collect()
}

#[track_caller]
fn await_line(process: &Process, text: &str) -> String {
    eventually(|| {
        lines_with(process, text)
            .pop()
            .ok_or(format!("no line has {text:?}"))
    })
}
