//! A WebSocket client that reads and answers pings only when it is asked for a frame.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tungstenite::client::IntoClientRequest;
use tungstenite::{Error, HandshakeError, Message, WebSocket};

use crate::support::{PATIENCE, Server};

/// A status or a close code, and the reason.
pub type Refusal = (u16, String);

pub struct Session(pub WebSocket<Steady>);

/// The end of an io_uring on this thread interrupts a later read, and tungstenite would give up.
#[derive(Debug)]
pub struct Steady(TcpStream);

impl Read for Steady {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(into) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                read => return read,
            }
        }
    }
}

impl Write for Steady {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `rest` begins with a topic of `public/default`.
pub fn path(kind: &str, rest: &str) -> String {
    format!("v2/{kind}/persistent/public/default/{rest}")
}

impl Session {
    /// `path` follows `/ws/`.
    pub fn try_open(
        server: &Server,
        path: &str,
        headers: &[(&'static str, &str)],
    ) -> Result<Self, Refusal> {
        let url = format!("ws://{}/ws/{path}", server.http_address);
        let mut request = url.into_client_request().unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        let stream = TcpStream::connect(server.http_address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        match tungstenite::client(request, Steady(stream)) {
            Ok((socket, _)) => Ok(Self(socket)),
            Err(HandshakeError::Failure(Error::Http(answer))) => {
                let body = String::from_utf8_lossy(answer.body().as_deref().unwrap_or_default());
                Err((answer.status().as_u16(), body.into()))
            }
            Err(other) => panic!("{other}"),
        }
    }

    #[track_caller]
    pub fn open(server: &Server, path: &str) -> Self {
        Self::try_open(server, path, &[]).unwrap()
    }

    /// 101 if it is let in.
    pub fn status(server: &Server, path: &str, headers: &[(&'static str, &str)]) -> u16 {
        Self::try_open(server, path, headers).map_or_else(|(status, _)| status, |_| 101)
    }

    pub fn send(&mut self, frame: Value) {
        self.0.send(Message::text(frame.to_string())).unwrap();
    }

    pub fn send_text(&mut self, text: impl ToString) {
        self.send(json!({ "payload": BASE64_STANDARD.encode(text.to_string()) }));
    }

    pub fn next(&mut self) -> Result<Value, Refusal> {
        loop {
            match self.0.read().unwrap() {
                Message::Text(text) => return Ok(serde_json::from_str(&text).unwrap()),
                Message::Close(Some(frame)) => {
                    let _ = self.0.flush();
                    return Err((frame.code.into(), frame.reason.to_string()));
                }
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn expect_ok(&mut self) {
        let answer = self.next().unwrap();
        assert_eq!(answer["result"], "ok", "{answer}");
    }

    #[track_caller]
    pub fn publish(&mut self, text: impl ToString) {
        self.send_text(text);
        self.expect_ok();
    }

    /// The next message's payload, which it acknowledges.
    #[track_caller]
    pub fn consume(&mut self) -> String {
        let message = self.next().unwrap();
        self.send(json!({ "messageId": message["messageId"] }));
        let payload = BASE64_STANDARD.decode(message["payload"].as_str().unwrap());
        String::from_utf8(payload.unwrap()).unwrap()
    }

    /// Returns once the server has answered.
    pub fn close(mut self) {
        self.0.close(None).unwrap();
        while !self.0.read().unwrap().is_close() {}
    }

    /// Passes over the frames before it.
    pub fn closing(&mut self) -> Refusal {
        loop {
            if let Err(closing) = self.next() {
                return closing;
            }
        }
    }
}
