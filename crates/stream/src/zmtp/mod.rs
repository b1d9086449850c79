//! As much of ZMTP 3.0 and 3.1 as a SUB and a DEALER socket need, with the NULL mechanism.

mod connection;
mod frames;
mod handshake;

pub(crate) use connection::Connection;
pub(crate) use frames::{MAX_FRAMES, MAX_MESSAGE_BYTES};
pub(crate) use handshake::Role;
