//! Batches in, scores out.
//!
//! A [`Fleet`] has a [`Stream`] for each rank of each worker. A transport reports what happens on
//! its sockets to [`Fleet::handle`] and does what the answer asks for. Nothing here does I/O or
//! reads a clock.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod aligned;
mod cursor;
mod fleet;
mod hashing;
mod journal;
mod ledger;
mod model_state;
mod names;
mod rehash;
mod report;
mod score;
mod snapshot;
mod status;
mod stream;
mod traits;
mod turnover;
mod upkeep;

pub use cursor::Break;
pub use fleet::{Fleet, Limits};
pub use hashing::{HashHints, HashReport, Mismatch, Verification, Verifier, VerifyMode};
pub use journal::{Entry, Journal, StreamId};
pub use kvatlas_index::{BlockKey, MediaItem, Prompt};
pub use ledger::block_keys;
pub use report::{Caveat, Counters, ErrorKind, Report};
pub use score::{Hit, ModelError, Score, Scores};
pub use snapshot::{Record, SavedStream, SnapshotError, SnapshotReader, SnapshotWriter};
pub use status::State;
pub use stream::{Stream, StreamOptions, Vitals};
pub use traits::{Drafter, StateLoss, Traits};
pub use upkeep::{CacheLoss, UPKEEP_INTERVAL};
