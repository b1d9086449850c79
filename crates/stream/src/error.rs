//! Why a connection ended, or never began.

use std::io;

use thiserror::Error;

use crate::zmtp::{MAX_FRAMES, MAX_MESSAGE_BYTES};

#[derive(Debug, Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer hung up during the ZMQ handshake; is this the right port?")]
    ClosedInHandshake,
    #[error("no ZMQ handshake came in time")]
    HandshakeTimeout,
    #[error("the peer does not speak ZMTP 3; is this its event port?")]
    NotZmtp,
    #[error("the peer asks for a ZMQ security mechanism other than NULL")]
    Mechanism,
    #[error("the peer is a {found:?} socket, but a {wanted} socket is needed here")]
    SocketType { found: String, wanted: &'static str },
    #[error("the peer broke the ZMTP framing")]
    Framing,
    #[error("the peer announced a message of {0} bytes or more; the limit is {MAX_MESSAGE_BYTES}")]
    Oversized(u64),
    #[error("the peer sent a message of more than {MAX_FRAMES} frames")]
    TooManyFrames,
    #[error("the peer does not answer heartbeats")]
    Silent,
    #[error("another process has taken over the endpoint")]
    Superseded,
}
