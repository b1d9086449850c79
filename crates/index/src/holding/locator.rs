//! From an engine's hash to the segments that may have it.
//!
//! An entry is a 32-bit hint: a segment's number and some bits of the hash. The caller checks each
//! against the segment, so a stale one is harmless, and removing a block need not touch the table.
//! When it fills up, it is rebuilt from the blocks that are still known.

use std::hash::{BuildHasher, RandomState};

use kvatlas_events::EngineHash;

use super::segment::SegmentId;

const SLOTS: usize = 15;
/// Hints per bucket just after a rebuild, and when the next one is due.
const FRESH_LOAD: usize = 6;
const FULL_LOAD: usize = 12;

/// One cache line. What does not fit goes to the next bucket.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Bucket {
    used: u32,
    hints: [u32; SLOTS],
}

#[derive(Debug)]
pub(super) struct Locator {
    buckets: Vec<Bucket>,
    hints: usize,
    /// The bits of a hint that hold the segment's number.
    segment_mask: u32,
    /// Engines' hashes follow from prompts, which clients choose.
    secret: u64,
}

impl Default for Locator {
    fn default() -> Self {
        Self { buckets: Vec::new(), hints: 0, segment_mask: 0, secret: RandomState::new().hash_one(0) }
    }
}

impl Locator {
    /// Empties the table and sizes it for this many hashes and segments, with room to grow.
    pub(super) fn reset(&mut self, hashes: usize, segments: usize) {
        let buckets = hashes / FRESH_LOAD + 1;
        self.buckets.clear();
        if !(buckets..=buckets + buckets / 8).contains(&self.buckets.capacity()) {
            // The old table goes first, so that the two never exist together.
            self.buckets = Vec::new();
            self.buckets.reserve_exact(buckets + buckets / 16);
        }
        self.buckets.resize(self.buckets.capacity(), Bucket::default());
        self.hints = 0;
        self.segment_mask =
            u32::try_from((2 * segments.max(128)).next_power_of_two() - 1).unwrap_or(u32::MAX);
    }

    #[inline]
    pub(super) fn has_room(&self, hashes: usize, segment: SegmentId) -> bool {
        self.hints + hashes <= self.buckets.len() * FULL_LOAD && segment <= self.segment_mask
    }

    pub(super) fn is_oversized_for(&self, hashes: usize) -> bool {
        self.buckets.len() > 64 + 4 * hashes / FRESH_LOAD
    }

    /// There must be room.
    #[inline]
    pub(super) fn insert(&mut self, hashes: &[EngineHash], segment: SegmentId) {
        self.hints += hashes.len();
        for &hash in hashes {
            let (mut at, tag) = self.address(hash);
            loop {
                let bucket = &mut self.buckets[at];
                if let Some(slot) = bucket.hints.get_mut(bucket.used as usize) {
                    *slot = tag | segment;
                    bucket.used += 1;
                    break;
                }
                // An engine that repeats one hash must not build an ever longer overflow.
                if bucket.hints.contains(&(tag | segment)) {
                    break;
                }
                at = self.after(at);
            }
        }
    }

    /// The first answer that `check` gives for a segment that may have `hash`.
    #[inline]
    pub(super) fn find<T>(
        &self,
        hash: EngineHash,
        mut check: impl FnMut(SegmentId) -> Option<T>,
    ) -> Option<T> {
        let (mut at, tag) = self.address(hash);
        loop {
            let bucket = self.buckets.get(at)?;
            let hints = bucket.hints.iter().enumerate();
            let alike = hints
                .fold(0u32, |mask, (slot, hint)| mask | u32::from(hint & !self.segment_mask == tag) << slot);
            let mut candidates = alike & ((1 << bucket.used) - 1);
            while candidates != 0 {
                let slot = candidates.ilog2();
                if let Some(found) = check(bucket.hints[slot as usize] & self.segment_mask) {
                    return Some(found);
                }
                candidates ^= 1 << slot;
            }
            if (bucket.used as usize) < SLOTS {
                return None;
            }
            at = self.after(at);
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.buckets.capacity() * size_of::<Bucket>()
    }

    /// The home bucket and the tag.
    #[inline]
    fn address(&self, hash: EngineHash) -> (usize, u32) {
        let product = u128::from(hash.0 ^ self.secret) * 0x9e37_79b9_7f4a_7c15;
        let mixed = product as u64 ^ (product >> 64) as u64;
        let bucket = ((mixed >> 32) * self.buckets.len() as u64) >> 32;
        (bucket as usize, mixed as u32 & !self.segment_mask)
    }

    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }
}
