//! Captures and traces, in the forms that `docs/captures.md` describes.
//!
//! A [`Recorder`] writes a fleet's journal and its queries. An [`Input`] reads that, a trace of an
//! engine's messages or a trace of requests, one item at a time.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod chunks;
mod input;
mod item;
mod lines;
mod number;
mod outcome;
mod output;
mod parts;
mod record;
mod recorder;

pub use input::{Input, ReadError, Reading};
pub use item::{Content, Item, Meta, Place, Request, Session, SessionTurn};
pub use outcome::{Booking, Lengths, Outcome};
pub use output::Rotation;
pub use record::{Query, Routed, Run};
pub use recorder::{Recorder, Recording, Tally};
