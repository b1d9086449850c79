//! The greeting and the READY command.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::frames::{self, Item};
use crate::LinkError;
use crate::socket::Socket;

/// For resolving a name and connecting, and again for greeting.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const GREETING_BYTES: usize = 64;
const SIGNATURE_BYTES: usize = 10;
const MECHANISM: std::ops::Range<usize> = 12..32;
const MAX_READY_BYTES: usize = 4096;
const SOCKET_TYPE: &[u8] = b"Socket-Type";

/// The kind of socket that we are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Subscriber,
    Dealer,
    Publisher,
    Router,
}

impl Role {
    /// Its own name, and those of the peers that it takes, the usual one first.
    fn names(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Subscriber => ("SUB", &["PUB", "XPUB"]),
            Self::Dealer => ("DEALER", &["ROUTER"]),
            Self::Publisher => ("PUB", &["SUB", "XSUB"]),
            Self::Router => ("ROUTER", &["DEALER", "REQ"]),
        }
    }

    fn check_peer(self, found: &[u8]) -> Result<(), LinkError> {
        let (_, peers) = self.names();
        if peers.iter().any(|peer| peer.as_bytes() == found) {
            return Ok(());
        }
        let found = String::from_utf8_lossy(found).chars().take(16).collect();
        Err(LinkError::SocketType { found, wanted: peers[0] })
    }
}

/// Returns whether the peer speaks 3.1 or later. Nothing past its READY is read.
pub(super) async fn perform(socket: &mut Socket, role: Role) -> Result<bool, LinkError> {
    timeout(HANDSHAKE_TIMEOUT, exchange(socket, role)).await.map_err(|_| LinkError::HandshakeTimeout)?
}

async fn exchange(socket: &mut Socket, role: Role) -> Result<bool, LinkError> {
    let ours = greeting();
    socket.write_all(&ours).await?;
    let mut theirs = [0; GREETING_BYTES];
    // Each part is judged as it comes, since another protocol may never send 64 bytes.
    read_exact(socket, &mut theirs[..1]).await?;
    if theirs[0] == ours[0] {
        read_exact(socket, &mut theirs[1..=SIGNATURE_BYTES]).await?;
    }
    if theirs[SIGNATURE_BYTES - 1] & 1 == 0 || theirs[SIGNATURE_BYTES] < 3 {
        return Err(LinkError::NotZmtp);
    }
    read_exact(socket, &mut theirs[SIGNATURE_BYTES + 1..]).await?;
    if theirs[MECHANISM] != ours[MECHANISM] {
        return Err(LinkError::Mechanism);
    }
    socket.write_all(&ready(role)).await?;
    role.check_peer(&read_socket_type(socket).await?)?;
    Ok((theirs[SIGNATURE_BYTES], theirs[SIGNATURE_BYTES + 1]) >= (3, 1))
}

fn greeting() -> [u8; GREETING_BYTES] {
    let mut greeting = [0; GREETING_BYTES];
    greeting[0] = 0xff;
    greeting[SIGNATURE_BYTES - 1..][..7].copy_from_slice(b"\x7f\x03\x01NULL");
    greeting
}

fn ready(role: Role) -> Vec<u8> {
    let name = role.names().0.as_bytes();
    let property =
        [&[SOCKET_TYPE.len() as u8], SOCKET_TYPE, &(name.len() as u32).to_be_bytes(), name].concat();
    let mut output = Vec::new();
    frames::write_command(&mut output, "READY", &property);
    output
}

async fn read_socket_type(socket: &mut Socket) -> Result<Vec<u8>, LinkError> {
    let mut input = Vec::new();
    while input.len() < MAX_READY_BYTES {
        let mut byte = [0];
        read_exact(socket, &mut byte).await?;
        input.extend(byte);
        let mut found = None;
        let used = frames::split(&input, |item| {
            if let Item::Command { name: b"READY", data } = item {
                found = socket_type_in(data).map(<[u8]>::to_vec);
            }
        })?;
        if used > 0 {
            return found.ok_or(LinkError::Framing);
        }
    }
    Err(LinkError::Framing)
}

fn socket_type_in(mut properties: &[u8]) -> Option<&[u8]> {
    loop {
        let (name, rest) = frames::short_field(properties)?;
        let (&length, rest) = rest.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u32::from_be_bytes(length) as usize)?;
        if name.eq_ignore_ascii_case(SOCKET_TYPE) {
            return Some(value);
        }
        properties = rest;
    }
}

async fn read_exact(socket: &mut Socket, buffer: &mut [u8]) -> Result<(), LinkError> {
    match socket.read_exact(buffer).await {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(LinkError::ClosedInHandshake),
        Err(error) => Err(error.into()),
    }
}
