//! The prompts of late that end where a block does, and whose blocks were all cached.
//!
//! An engine always computes a prompt's last token. If that leaves such a prompt no hit, the engine
//! stores all of it again, which on the wire is the same as a longer prompt's report of its hit.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::cast_slice;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A prompt that has lost its slot only leaves a copy unconfirmed.
const SLOTS: usize = 1024;
const END_TOKENS: usize = 16;

/// Tells runs of tokens apart by their length and their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn of(tokens: &[u32]) -> Self {
        let end = &tokens[tokens.len().saturating_sub(END_TOKENS)..];
        Self(xxh3_64_with_seed(cast_slice(end), tokens.len() as u64))
    }
}

#[derive(Debug)]
pub(crate) struct AlignedPrompts(Box<[AtomicU64]>);

impl Default for AlignedPrompts {
    fn default() -> Self {
        Self(std::iter::repeat_with(AtomicU64::default).take(SLOTS).collect())
    }
}

impl AlignedPrompts {
    pub(crate) fn note(&self, tokens: &[u32]) {
        let Fingerprint(print) = Fingerprint::of(tokens);
        self.0[print as usize % SLOTS].store(print, Ordering::Relaxed);
    }

    /// Whether such a prompt was scored. Each accounts for one store.
    pub(crate) fn take(&self, Fingerprint(print): Fingerprint) -> bool {
        self.0[print as usize % SLOTS]
            .compare_exchange(print, 0, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    }
}
