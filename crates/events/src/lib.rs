//! The KV-cache events that vLLM and SGLang publish: msgpack bytes to events and back.
//!
//! Nothing here does I/O, and no input makes it panic.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod decode;
mod encode;
mod error;
mod event;
mod extra_keys;
mod feed;
mod fields;
mod msgpack;
mod numbers;
mod tokens;
mod trtllm;

pub use decode::{Batch, Decoder, peek_rank, peek_timestamp};
pub use encode::BatchWriter;
pub use error::{BatchError, Skip, SkipReason};
pub use event::{Adapter, Attention, EngineHash, Event, Location, Removed, Stored};
pub use extra_keys::{ExtraKey, ExtraKeys};
pub use feed::{ReplayRequest, Signal, Wants};
pub use trtllm::{Translated, TrtllmTranslator};

/// Of one worker.
pub const MAX_RANKS: u32 = 1024;
