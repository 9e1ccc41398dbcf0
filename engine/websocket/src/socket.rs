//! A WebSocket whose memory is known.
//!
//! tungstenite has the protocol. Left to read by itself, it would take room for whatever a frame
//! claims, and keep it for good. So it is handed whole frames, a large one only once the budget has
//! room, and is then replaced.

use std::future::poll_fn;
use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use futures::FutureExt;
use geminga_shard::{Acquire, Budget, Charge};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tungstenite::protocol::frame::{CloseFrame, Frame, FrameHeader};
use tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message, Utf8Bytes};

use crate::ending::Ending;

const READ_BYTES: usize = 16 << 10;

/// What tungstenite keeps between messages.
const KEPT_BYTES: usize = 2 << 10;

/// A longer message waits for the budget.
const SMALL_BYTES_MAX: usize = 64 << 10;

/// Behind this much no further message is delivered.
const DELIVERY_QUEUE_BYTES: usize = 64 << 10;

/// Behind this much nothing is read, since most frames want an answer.
const ANSWER_QUEUE_BYTES: usize = 1 << 20;

/// Reads and frames in a row, before other sessions have their turn.
const STEPS_PER_TURN: usize = 64;

/// By RFC 6455.
const CONTROL_BYTES_MAX: u64 = 125;
const REASON_BYTES_MAX: usize = 123;

/// A connection whose HTTP has ended. It is polled from the sessions' thread.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

enum Grant {
    None,
    Waiting(Acquire),
    Held(Charge),
}

pub(crate) struct Socket {
    io: Box<dyn Io>,
    memory: Budget,
    message_bytes_max: usize,
    protocol: WebSocketContext,
    received: BytesMut,
    /// Of the message that `protocol` has begun.
    fragment_bytes: usize,
    grant: Grant,
    outgoing: BytesMut,
    /// The most that `outgoing` has held since it was empty, and so what it keeps.
    outgoing_peak_bytes: usize,
    /// Since the session began.
    pub read_bytes: u64,
    pub written_bytes: u64,
}

fn protocol() -> WebSocketContext {
    let unlimited = (WebSocketConfig::default().max_frame_size(None)).max_message_size(None);
    WebSocketContext::new(Role::Server, Some(unlimited.read_buffer_size(KEPT_BYTES)))
}

impl Socket {
    pub fn new(io: Box<dyn Io>, memory: Budget, message_bytes_max: usize) -> Self {
        Self {
            io,
            memory,
            message_bytes_max,
            protocol: protocol(),
            received: BytesMut::new(),
            fragment_bytes: 0,
            grant: Grant::None,
            outgoing: BytesMut::new(),
            outgoing_peak_bytes: 0,
            read_bytes: 0,
            written_bytes: 0,
        }
    }

    /// What it holds and has not charged to the budget itself.
    pub fn uncharged_bytes(&self) -> usize {
        let incoming = self.received.len() + self.fragment_bytes;
        incoming.saturating_sub(self.granted_bytes()) + self.outgoing_peak_bytes
    }

    pub fn granted_bytes(&self) -> usize {
        match &self.grant {
            Grant::Held(charge) => charge.bytes(),
            _ => 0,
        }
    }

    pub fn is_waiting_for_memory(&self) -> bool {
        matches!(self.grant, Grant::Waiting(_))
    }

    /// Call it when reading pauses, or all behind it in the budget's queue would wait too.
    pub fn stop_waiting(&mut self) {
        if self.is_waiting_for_memory() {
            self.grant = Grant::None;
        }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.outgoing.len()
    }

    pub fn has_room(&self) -> bool {
        self.outgoing.len() < DELIVERY_QUEUE_BYTES
    }

    /// The next message. Pings are answered on the way.
    pub fn poll_text(&mut self, cx: &mut Context<'_>) -> Poll<Result<Utf8Bytes, Ending>> {
        for _ in 0..STEPS_PER_TURN {
            if self.outgoing.len() >= ANSWER_QUEUE_BYTES {
                self.stop_waiting();
                return Poll::Pending;
            }
            match ready!(self.poll_frame_bytes(cx))? {
                Some(bytes) if bytes <= self.received.len() => {
                    if let Some(text) = self.take_frame(bytes)? {
                        return Poll::Ready(Ok(text));
                    }
                }
                _ => ready!(self.poll_fill(cx))?,
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// The size of the next frame, if its header has come, once there is memory for its message.
    fn poll_frame_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<usize>, Ending>> {
        let mut cursor = Cursor::new(&self.received);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(malformed)? else {
            return Poll::Ready(Ok(None));
        };
        let (header_bytes, bytes_max) = (cursor.position() as usize, self.message_bytes_max);
        let room = match header.opcode {
            OpCode::Control(_) => CONTROL_BYTES_MAX,
            OpCode::Data(_) => bytes_max.saturating_sub(self.fragment_bytes) as u64,
        };
        if length > room {
            let reason = format!("A message has at most {bytes_max} bytes, with its JSON");
            return Poll::Ready(Err(Ending::by_server(CloseCode::Size, reason)));
        }
        let so_far = self.fragment_bytes + length as usize;
        let is_data = matches!(header.opcode, OpCode::Data(_));
        if is_data && so_far > SMALL_BYTES_MAX && matches!(self.grant, Grant::None) {
            let bytes = if header.is_final { so_far } else { bytes_max };
            self.grant = Grant::Waiting(self.memory.acquire(bytes));
        }
        if let Grant::Waiting(acquire) = &mut self.grant {
            self.grant = Grant::Held(ready!(acquire.poll_unpin(cx)));
        }
        Poll::Ready(Ok(Some(header_bytes + length as usize)))
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Ending>> {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space);
        if self.received.is_empty() {
            self.received = BytesMut::new();
        }
        ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer)).map_err(broken)?;
        self.read_bytes += buffer.filled().len() as u64;
        self.received.extend_from_slice(buffer.filled());
        Poll::Ready(match buffer.filled() {
            [] => Err(broken(ErrorKind::UnexpectedEof.into())),
            _ => Ok(()),
        })
    }

    fn take_frame(&mut self, bytes: usize) -> Result<Option<Utf8Bytes>, Ending> {
        let mut buffers = Buffers {
            frame: &self.received[..bytes],
            outgoing: &mut self.outgoing,
        };
        let message = self.protocol.read(&mut buffers);
        if matches!(message, Ok(Message::Ping(_))) {
            self.protocol.flush(&mut buffers).map_err(malformed)?;
        }
        self.received.advance(bytes);
        match message {
            Ok(Message::Text(text)) => {
                if text.len() > KEPT_BYTES {
                    self.protocol = protocol();
                }
                if text.len() > READ_BYTES {
                    self.received = self.received[..].into();
                }
                (self.fragment_bytes, self.grant) = (0, Grant::None);
                Ok(Some(text))
            }
            Ok(Message::Binary(_)) => Err(Ending::by_server(
                CloseCode::Unsupported,
                "Send JSON in text frames, not in binary ones",
            )),
            Ok(Message::Close(frame)) => Err(Ending::ByClient(frame.map(|it| it.code))),
            Ok(_) => Ok(None),
            Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                self.fragment_bytes += bytes;
                Ok(None)
            }
            Err(error) => Err(malformed(error)),
        }
    }

    pub fn send(&mut self, message: &impl Serialize) {
        let json = serde_json::to_vec(message).expect("its keys are strings");
        self.queue(Frame::message(json, OpCode::Data(Data::Text), true));
    }

    pub fn ping(&mut self) {
        self.queue(Frame::ping(Vec::new()));
    }

    fn queue(&mut self, frame: Frame) {
        (frame.format(&mut (&mut self.outgoing).writer())).expect("the buffer grows");
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Ending>> {
        self.outgoing_peak_bytes = self.outgoing_peak_bytes.max(self.outgoing.len());
        while !self.outgoing.is_empty() {
            let written = ready!(Pin::new(&mut self.io).poll_write(cx, &self.outgoing));
            let written = written.map_err(broken)?;
            if written == 0 {
                return Poll::Ready(Err(broken(ErrorKind::WriteZero.into())));
            }
            self.outgoing.advance(written);
            self.written_bytes += written as u64;
            if self.outgoing.len() <= self.outgoing_peak_bytes / 4 {
                self.outgoing = self.outgoing[..].into();
                self.outgoing_peak_bytes = self.outgoing.len();
            }
        }
        Pin::new(&mut self.io).poll_flush(cx).map_err(broken)
    }

    /// Says why, and reads on until the client hangs up: to close with bytes unread would reset
    /// the connection, and could take the last answers with it. The caller limits the time.
    pub async fn close(mut self, ending: &Ending) -> Result<(), Ending> {
        let frame = |code, reason: &str| CloseFrame {
            code,
            reason: reason[..reason.floor_char_boundary(REASON_BYTES_MAX)].into(),
        };
        self.queue(Frame::close(match ending {
            Ending::Broken(_) => return Ok(()),
            Ending::ByClient(code) => code.map(|code| frame(code, "")),
            Ending::ByServer(code, reason) => Some(frame(*code, reason)),
        }));
        self.grant = Grant::None;
        poll_fn(|cx| self.poll_flush(cx)).await?;
        let shut = poll_fn(|cx| Pin::new(&mut self.io).poll_shutdown(cx)).await;
        shut.map_err(broken)?;
        if matches!(ending, Ending::ByClient(_)) {
            return Ok(());
        }
        loop {
            self.received.clear();
            poll_fn(|cx| self.poll_fill(cx)).await?;
            geminga_shard::yield_now().await;
        }
    }
}

fn broken(error: io::Error) -> Ending {
    Ending::Broken(error.to_string())
}

fn malformed(error: Error) -> Ending {
    match error {
        Error::Utf8(_) => Ending::by_server(CloseCode::Invalid, "A text frame must be UTF-8"),
        other => Ending::by_server(CloseCode::Protocol, other),
    }
}

/// What tungstenite takes for the connection.
struct Buffers<'a> {
    frame: &'a [u8],
    outgoing: &'a mut BytesMut,
}

impl Read for Buffers<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.frame {
            [] => Err(ErrorKind::WouldBlock.into()),
            _ => self.frame.read(into),
        }
    }
}

impl Write for Buffers<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.outgoing.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
