//! What can be wrong with a batch, and with one event in it.

use thiserror::Error;

/// The batch cannot be read from here on.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum BatchError {
    #[error("the payload ends in the middle of a value")]
    Truncated,
    #[error("the payload holds the byte 0xc1, which is not msgpack")]
    ReservedByte,
    #[error("the payload nests values too deeply")]
    TooDeep,
    #[error("the payload is not an array of a timestamp and events")]
    NotABatch,
    #[error("the batch's timestamp is not a number")]
    Timestamp,
    #[error("the batch's events are not an array")]
    Events,
    #[error("the batch's rank is neither nil nor a 32-bit unsigned integer")]
    Rank,
    #[error("bytes follow the end of the batch")]
    TrailingBytes,
}

/// An event that was passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Skip {
    pub reason: SkipReason,
    /// It may have been a removal or a clear, so nothing learned before it can be trusted.
    pub may_remove: bool,
}

/// Why an event was passed over.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum SkipReason {
    #[error("the event is neither an array nor a map with a type name")]
    Untyped,
    #[error("the event's type is not known")]
    UnknownType,
    #[error("the event lacks a required field")]
    MissingField,
    #[error("a field of the event has the wrong type or is out of range")]
    InvalidField,
    #[error("the event has tokens but no positive block size")]
    BlockSize,
    #[error("the event's tokens, hashes and per-block keys do not add up to whole blocks")]
    Ragged,
}

impl SkipReason {
    /// The name in metrics and logs.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Why a field could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Sound msgpack, but not what the field takes. It can be stepped over.
    Invalid,
    Broken(BatchError),
}

impl From<BatchError> for Fault {
    fn from(error: BatchError) -> Self {
        Self::Broken(error)
    }
}
