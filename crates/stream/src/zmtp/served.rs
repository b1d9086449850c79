//! A connection to our PUB or ROUTER socket: a few short messages in, and many out.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::frames::{self, Item};
use super::handshake::{self, Role};
use crate::LinkError;
use crate::socket::Socket;

/// Far more than a subscription or a request for replay takes.
const MAX_INPUT_BYTES: usize = 4096;
/// A peer that takes no message for this long is hung up on.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Served {
    socket: Socket,
    input: Vec<u8>,
    unsent: Vec<u8>,
}

impl Served {
    pub(crate) async fn greet(mut socket: Socket, role: Role) -> Result<Self, LinkError> {
        handshake::perform(&mut socket, role).await?;
        Ok(Self { socket, input: Vec::new(), unsent: Vec::new() })
    }

    /// Reads once, and may be cancelled. Subscriptions are given as ZMTP 3.0 writes them.
    pub(crate) async fn receive(&mut self, mut visit: impl FnMut(&[&[u8]])) -> Result<(), LinkError> {
        let mut fresh = [0; 512];
        match self.socket.read(&mut fresh).await? {
            0 => return Err(LinkError::Closed),
            length => self.input.extend(&fresh[..length]),
        }
        let used = frames::split(&self.input, |item| match item {
            Item::Message(frames) => visit(frames),
            Item::Command { name: b"SUBSCRIBE", data } => visit(&[&[&[1], data].concat()]),
            Item::Command { name: b"CANCEL", data } => visit(&[&[&[0], data].concat()]),
            Item::Command { name: b"PING", data: [_, _, echo @ ..] } => {
                frames::write_pong(&mut self.unsent, echo)
            }
            Item::Command { .. } => {}
        })?;
        self.input.drain(..used);
        if self.input.len() > MAX_INPUT_BYTES {
            Err(LinkError::Oversized(self.input.len() as u64))
        } else {
            Ok(())
        }
    }

    pub(crate) fn queue(&mut self, frames: &[&[u8]]) {
        frames::write_message(&mut self.unsent, frames);
    }

    pub(crate) async fn flush(&mut self) -> Result<(), LinkError> {
        let unsent = std::mem::take(&mut self.unsent);
        Ok(timeout(SEND_TIMEOUT, self.socket.write_all(&unsent)).await.map_err(|_| LinkError::Silent)??)
    }
}
