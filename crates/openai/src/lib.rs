//! OpenAI requests and streams: reading them, and continuing them elsewhere. No I/O.
//!
//! A [`Watcher`] passes a stream on as it is. A [`Continuation`] rewrites one so that it can be continued on
//! another worker; `docs/proxy.md` gives its rules.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod answer;
mod continuation;
mod fault;
mod members;
mod resumable;
mod sse;
mod stop;
mod turn;

pub use answer::{Flow, Usage, Watcher};
pub use continuation::{Continuation, Decode};
pub use fault::{Failure, Fault};
pub use members::{Members, Operation, object};
pub use sse::{Events, is_comment, write_event};
pub use turn::Turn;
