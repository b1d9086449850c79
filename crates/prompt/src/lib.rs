//! Text and chats to the token ids that an engine will see. `docs/text.md` states the rules.
//!
//! A [`Library`] loads each model's tokenizer and chat template, and works on threads of its own.
//! It never guesses: where it cannot be sure of an id, it stops and gives a [`Shortfall`].

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod chat;
mod content;
mod content_format;
mod conversation;
mod encoder;
mod format;
mod harmony;
mod hub;
mod json_values;
mod library;
mod loader;
mod messages;
mod model;
mod python_json;
mod python_numbers;
mod rebuild;
mod render;
mod request;
mod responses;
mod shortfall;
mod template;
mod tokenizer;

pub use content::{Content, Media};
pub use encoder::THREADS_VARIABLE;
pub use library::{BYTES_PER_TOKEN, Encoding, Library, blind_estimate};
pub use model::Model;
pub use request::{Dialect, Request};
pub use shortfall::{Reason, Shortfall};
