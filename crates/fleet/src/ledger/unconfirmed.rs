//! Copies that the events neither confirm nor rule out.
//!
//! With `kv_cache_report_mode=full` vLLM announces a request's hit again, from the prompt's start
//! and in the very shape of a store. No removal will match that. So such a repeat is not counted,
//! and once the counted copies are gone the block is in doubt: it is not scored, but may be there.

use kvatlas_events::EngineHash;
use kvatlas_index::Copies;
use serde::{Deserialize, Serialize};

/// The field names are part of the snapshot format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Unconfirmed {
    /// Possible further copies of blocks that are held.
    spares: Copies,
    /// Possible copies of blocks that are not.
    blocks: Copies,
    /// The stream's count of removed blocks at which the older half of `blocks` is taken to be gone.
    #[serde(skip)]
    next_expiry: Option<u64>,
}

/// A block in one cache group. Groups give a prefix the same hash.
#[derive(Clone, Copy)]
pub(super) struct GroupBlock(EngineHash);

impl GroupBlock {
    pub(super) fn primary(hash: EngineHash) -> Self {
        Self(hash)
    }

    pub(super) fn in_group(hash: EngineHash, group: u32) -> Self {
        Self(EngineHash(hash.0.wrapping_add(u64::from(group) + 1)))
    }
}

impl Unconfirmed {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.spares.is_empty() && self.blocks.is_empty()
    }

    #[inline]
    pub(super) fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub(super) fn is_in_doubt(&self, GroupBlock(key): GroupBlock) -> bool {
        self.blocks.contains(key)
    }

    pub(super) fn concerns(&self, block: GroupBlock) -> bool {
        self.spares.contains(block.0) || self.is_in_doubt(block)
    }

    /// The engine may have one more copy of this block than is counted.
    pub(super) fn add(&mut self, GroupBlock(key): GroupBlock, is_held: bool) {
        if is_held { &mut self.spares } else { &mut self.blocks }.add(key, 1);
    }

    /// Call it after a removal has been applied.
    pub(super) fn note_removal(&mut self, GroupBlock(key): GroupBlock, was_held: bool, is_held: bool) {
        if !was_held {
            self.blocks.remove_one(key);
        } else if !is_held && let copies @ 1.. = self.spares.take(key) {
            self.blocks.add(key, copies);
        }
    }

    /// The block is counted again. Unless it was computed for a miss, its other copies may remain.
    pub(super) fn note_held(&mut self, GroupBlock(key): GroupBlock, was_missed: bool) {
        if let (copies @ 1.., false) = (self.blocks.take(key), was_missed) {
            self.spares.add(key, copies);
        }
    }

    /// One of the block's possible copies has proved to exist, and is counted from now on.
    pub(super) fn confirm(&mut self, block: GroupBlock) {
        if self.is_in_doubt(block) {
            self.blocks.remove_one(block.0);
            self.note_held(block, false);
        }
    }

    /// A copy that was there would have been evicted, or have shown itself as a store's ancestor,
    /// while the whole cache turned over. Returns whether any doubt has ended.
    pub(super) fn expire(&mut self, removed_blocks: u64, cache_blocks: usize) -> bool {
        if self.next_expiry.is_some_and(|due| removed_blocks < due) {
            return false;
        }
        self.next_expiry = Some(removed_blocks + cache_blocks.max(self.blocks.len()) as u64);
        self.blocks.expire_generation() > 0
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        self.spares.heap_bytes() + self.blocks.heap_bytes()
    }
}
