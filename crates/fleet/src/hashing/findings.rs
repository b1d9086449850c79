//! What verification has found out about a stream.

use kvatlas_hash::{Algorithm, KeyStyle};

/// A stream's hashes at one moment. The counts are in blocks, since the stream was opened.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HashReport {
    /// `None` until it is detected or given.
    pub scheme: Option<(Algorithm, String)>,
    pub verified: u64,
    pub mismatched: u64,
    pub unverifiable: u64,
    pub first_mismatch: Option<Mismatch>,
}

/// A block whose hash does not follow from its parent and content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    pub seq: u64,
    /// How many batches the stream had had with this one. Unlike `seq`, it survives restarts.
    pub ordinal: u64,
    /// Its place in its event, from 0.
    pub block: usize,
    pub announced: u64,
    /// `None` in an event that does not say which of its blocks the hashes belong to.
    pub computed: Option<u64>,
}

/// Shared by a stream and the verifier.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// The one that last fitted a block with extra keys.
    pub(super) style: KeyStyle,
    /// Sparse and offload events leave extra keys out, which matters only on a stream that has any.
    pub(super) has_shown_keys: bool,
    /// Without one, no event need show the keys of a skipped block.
    pub(super) has_full_attention: bool,
    pub(super) report: HashReport,
}
