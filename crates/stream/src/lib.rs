//! The sockets between kvatlas and engines.
//!
//! They speak ZMTP by code of our own, for reasons that `docs/architecture.md` gives.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod endpoint;
mod error;
mod listener;
mod message;
mod publisher;
mod replay;
mod socket;
mod subscriber;
mod zmtp;

pub use endpoint::{Endpoint, EndpointError};
pub use error::LinkError;
pub use listener::{Caller, Listener};
pub use message::Published;
pub use publisher::Publisher;
pub use subscriber::{Source, subscribe};
