//! A connection after its handshake: messages in, a few short ones out, and heartbeats.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, timeout};

use super::frames::{self, Item};
use super::handshake::{self, HANDSHAKE_TIMEOUT, Role};
use crate::socket::{self, Socket};
use crate::{Endpoint, LinkError};

const PING_AFTER: Duration = Duration::from_secs(3);
/// How long a PING may go without any byte coming back.
const PING_PATIENCE: Duration = Duration::from_secs(7);
/// A peer that does not read gets no further PONGs past this.
const MAX_UNSENT_BYTES: usize = 1024;
const READ_BYTES: usize = 256 << 10;

thread_local! {
    /// Shared by a thread's connections, so that one with no message under way has no buffer at all.
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES]);
}

pub(crate) struct Connection {
    socket: Socket,
    /// The start of a message. It grows with what has arrived, never with what was announced.
    unfinished: Vec<u8>,
    unsent: Vec<u8>,
    /// A ZMTP 3.0 peer may hang up at a PING.
    takes_pings: bool,
    last_heard: Instant,
    pinged_at: Option<Instant>,
}

impl Connection {
    pub(crate) async fn dial(endpoint: &Endpoint, role: Role) -> Result<Self, LinkError> {
        let dialled = timeout(HANDSHAKE_TIMEOUT, socket::connect(endpoint)).await;
        Self::greet(dialled.map_err(|_| std::io::Error::from(std::io::ErrorKind::TimedOut))??, role).await
    }

    /// A subscriber asks for every topic.
    pub(crate) async fn greet(mut socket: Socket, role: Role) -> Result<Self, LinkError> {
        let speaks_3_1 = handshake::perform(&mut socket, role).await?;
        let mut unsent = Vec::new();
        match role {
            Role::Subscriber if speaks_3_1 => frames::write_command(&mut unsent, "SUBSCRIBE", &[]),
            Role::Subscriber => frames::write_message(&mut unsent, &[&[1]]),
            _ => {}
        }
        let (unfinished, last_heard) = (Vec::new(), Instant::now());
        Ok(Self { socket, unfinished, unsent, takes_pings: speaks_3_1, last_heard, pinged_at: None })
    }

    /// Queues a message, which [`Connection::poll_receive`] sends.
    pub(crate) fn send(&mut self, frames: &[&[u8]]) {
        frames::write_message(&mut self.unsent, frames);
    }

    /// Sends what is queued, reads once, and visits each message that is now whole.
    #[inline]
    pub(crate) fn poll_receive(
        &mut self,
        context: &mut Context,
        mut visit: impl FnMut(&[&[u8]], Instant),
    ) -> Poll<Result<(), LinkError>> {
        while !self.unsent.is_empty()
            && let Poll::Ready(sent) = Pin::new(&mut self.socket).poll_write(context, &self.unsent)
        {
            self.unsent.drain(..sent?);
        }
        READ_BUFFER.with_borrow_mut(|buffer| {
            let mut read = ReadBuf::new(buffer);
            ready!(Pin::new(&mut self.socket).poll_read(context, &mut read))?;
            let fresh = read.filled();
            if fresh.is_empty() {
                return Poll::Ready(Err(LinkError::Closed));
            }
            let now = Instant::now();
            (self.last_heard, self.pinged_at) = (now, None);
            let mut joined = std::mem::take(&mut self.unfinished);
            if !joined.is_empty() {
                joined.extend_from_slice(fresh);
            }
            let input = if joined.is_empty() { fresh } else { &joined };
            let used = frames::split(input, |item| match item {
                Item::Message(frames) => visit(frames, now),
                Item::Command { name: b"PING", data: [_, _, echo @ ..] }
                    if self.unsent.len() < MAX_UNSENT_BYTES =>
                {
                    frames::write_pong(&mut self.unsent, echo);
                }
                Item::Command { .. } => {}
            })?;
            self.unfinished = if used == 0 && !joined.is_empty() { joined } else { input[used..].to_vec() };
            Poll::Ready(Ok(()))
        })
    }

    /// Pings a quiet peer, and fails for one that stays quiet. Returns when to call it again.
    pub(crate) fn check_pulse(&mut self, now: Instant) -> Result<Instant, LinkError> {
        match self.pinged_at {
            _ if !self.takes_pings => Ok(now + PING_PATIENCE),
            Some(pinged_at) if now >= pinged_at + PING_PATIENCE => Err(LinkError::Silent),
            Some(pinged_at) => Ok((pinged_at + PING_PATIENCE).min(now + PING_AFTER)),
            None if now < self.last_heard + PING_AFTER => Ok(self.last_heard + PING_AFTER),
            None => {
                // A time to live of zero asks nothing of the peer but the answer.
                frames::write_command(&mut self.unsent, "PING", &[0, 0]);
                self.pinged_at = Some(now);
                Ok(now + PING_AFTER)
            }
        }
    }
}
