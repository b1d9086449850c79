//! As much of ZMTP 3.0 and 3.1 as SUB, PUB, DEALER and ROUTER sockets need, with the NULL mechanism.

mod connection;
mod frames;
mod handshake;
mod served;

pub(crate) use connection::Connection;
pub(crate) use frames::{MAX_FRAMES, MAX_MESSAGE_BYTES};
pub(crate) use handshake::Role;
pub(crate) use served::Served;
