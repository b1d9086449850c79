//! The prompts of late that end where a block does, and whose blocks were all cached.
//!
//! An engine always computes a prompt's last token. If that leaves such a prompt no hit, the engine
//! stores all of it again, which on the wire is the same as a longer prompt's report of its hit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytemuck::cast_slice;
use kvatlas_index::HolderId;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Score, Stream};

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
pub(crate) struct AlignedPrompts {
    slots: Box<[AtomicU64]>,
    is_used: AtomicBool,
}

impl Default for AlignedPrompts {
    fn default() -> Self {
        Self {
            slots: std::iter::repeat_with(AtomicU64::default).take(SLOTS).collect(),
            is_used: false.into(),
        }
    }
}

impl AlignedPrompts {
    fn slot(&self, Fingerprint(print): Fingerprint, holder: HolderId) -> (&AtomicU64, u64) {
        let key = print.wrapping_add(holder.0.into());
        (&self.slots[key as usize % SLOTS], key)
    }

    pub(crate) fn note(&self, tokens: &[u32], holder: HolderId) {
        let (slot, key) = self.slot(Fingerprint::of(tokens), holder);
        slot.store(key, Ordering::Relaxed);
        self.is_used.store(true, Ordering::Relaxed);
    }

    /// Call it for each scored prompt. Its hits may be reported, so a store of just those tokens proves nothing any more.
    #[inline]
    pub(crate) fn review(&self, tokens: &[u32], recomputing: &[&Stream], hits: &[Score]) {
        recomputing.iter().for_each(|stream| self.note(tokens, stream.holder));
        if self.is_used.load(Ordering::Relaxed) {
            for Score { stream, hit, .. } in hits.iter().filter(|row| row.hit.gpu < tokens.len()) {
                self.take(Fingerprint::of(&tokens[..hit.gpu]), stream.holder);
            }
        }
    }

    /// Whether such a prompt was scored. Each accounts for one store.
    pub(crate) fn take(&self, tokens: Fingerprint, holder: HolderId) -> bool {
        let (slot, key) = self.slot(tokens, holder);
        slot.load(Ordering::Relaxed) == key && slot.swap(0, Ordering::Relaxed) == key
    }
}
