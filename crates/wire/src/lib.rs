//! Clients' requests and engines' answers. No I/O.
//!
//! A request is parsed once, into its [`Members`]. Each [`Route`] has a module that knows its fields. A [`Relay`]
//! passes a stream on, and can rewrite it so that another worker can continue it; `docs/proxy.md` gives the rules.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod answer;
mod batch;
mod continuation;
mod fault;
mod members;
mod relay;
mod resumable;
mod route;
mod sse;
mod stop;
pub mod token_json;
mod turn;

pub use answer::{Refusal, Step, Usage, Watcher};
pub use batch::{Batch, is_list_of_prompts};
pub use continuation::{Continuation, Decode};
pub use fault::{Failure, Fault};
pub use members::Members;
pub use relay::{Flow, Relay};
pub use route::{Route, stored_response_in_path};
pub use sse::{Events, is_comment, write_event};
pub use turn::Turn;

/// Of a prompt.
pub const MAX_TOKENS: usize = 1 << 21;
