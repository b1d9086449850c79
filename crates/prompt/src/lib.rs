//! Text and chats to the token ids that an engine will see. `docs/text.md` states the rules.
//!
//! A [`Library`] loads each model's tokenizer and chat template, and works on threads of its own.
//! It never guesses: where it cannot be sure of an id, it stops and gives a [`Shortfall`].

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod chat;
mod content_format;
mod conversation;
mod hub;
mod json_values;
mod library;
mod messages;
mod model;
mod python_json;
mod rebuild;
mod request;
mod responses;
mod shortfall;
mod template;
mod tokenizer;

pub use library::{BYTES_PER_TOKEN, Library, Tokenized, blind_estimate};
pub use model::Model;
pub use request::{Dialect, Request};
pub use shortfall::{Reason, Shortfall};
