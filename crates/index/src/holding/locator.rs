//! From an engine's hash to the segments that may have it.
//!
//! An entry is a 32-bit hint: a segment's number and some bits of the hash. The caller checks each
//! against the segment, so a stale one is harmless, and removing a block need not touch the table.
//! When it fills up, it is rebuilt from the blocks that are still known.

use std::hash::{BuildHasher, RandomState};

use kvatlas_events::EngineHash;

use super::segment::SegmentId;

const SLOTS: usize = 16;
/// Hints per bucket just after a rebuild, and when the next one is due.
const FRESH_LOAD: usize = 6;
const FULL_LOAD: usize = 13;
/// Blocks that come one by one enter the table together, so that their cache misses overlap.
const WAITING: usize = 16;
/// Set in every hint, so that none is taken for an empty slot.
const USED: u32 = 1 << 31;

/// One cache line, newest first. What does not fit goes to the next bucket.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Bucket([u32; SLOTS]);

impl Bucket {
    #[inline]
    fn is_full(&self) -> bool {
        self.0[SLOTS - 1] != 0
    }
}

#[derive(Debug)]
pub(super) struct Locator {
    buckets: Vec<Bucket>,
    hints: usize,
    waiting: [(EngineHash, SegmentId); WAITING],
    waiting_count: usize,
    /// The bits of a hint that hold the segment's number.
    segment_mask: u32,
    /// Engines' hashes follow from prompts, which clients choose.
    secret: u64,
}

impl Default for Locator {
    fn default() -> Self {
        Self {
            buckets: Vec::new(),
            hints: 0,
            waiting: [(EngineHash(0), 0); WAITING],
            waiting_count: 0,
            segment_mask: 0,
            secret: RandomState::new().hash_one(0),
        }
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
        (self.hints, self.waiting_count) = (0, 0);
        self.segment_mask =
            u32::try_from((2 * segments.max(128)).next_power_of_two() - 1).unwrap_or(u32::MAX) & !USED;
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
        let &[hash] = hashes else {
            return self.enter(hashes.iter().map(|&hash| (hash, segment)));
        };
        self.waiting[self.waiting_count % WAITING] = (hash, segment);
        self.waiting_count += 1;
        if self.waiting_count == WAITING {
            self.waiting_count = 0;
            self.enter(self.waiting.into_iter());
        }
    }

    fn enter(&mut self, entries: impl Iterator<Item = (EngineHash, SegmentId)>) {
        let (layout, buckets) = (self.layout(), &mut self.buckets[..]);
        for (hash, segment) in entries {
            let (mut at, tag) = layout.address(hash);
            // An engine that repeats one hash must not build an ever longer overflow.
            while buckets[at].is_full() && !buckets[at].0.contains(&(tag | segment)) {
                at = layout.after(at);
            }
            // Shifting, unlike a count of used slots, lets the next write start before this one's line arrives.
            let bucket = &mut buckets[at];
            if !bucket.is_full() {
                bucket.0.copy_within(..SLOTS - 1, 1);
                bucket.0[0] = tag | segment;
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
        let waiting = self.waiting[..self.waiting_count].iter().rev();
        if let found @ Some(_) = waiting.filter(|entry| entry.0 == hash).find_map(|entry| check(entry.1)) {
            return found;
        }
        let layout = self.layout();
        let (mut at, tag) = layout.address(hash);
        loop {
            let bucket = self.buckets.get(at)?;
            let hints = bucket.0.iter().enumerate();
            let mut candidates = hints
                .fold(0u32, |mask, (slot, hint)| mask | u32::from(hint & layout.tag_mask == tag) << slot);
            while candidates != 0 {
                let hint = bucket.0[candidates.trailing_zeros() as usize % SLOTS];
                if let found @ Some(_) = check(hint & self.segment_mask) {
                    return found;
                }
                candidates &= candidates - 1;
            }
            if !bucket.is_full() {
                return None;
            }
            at = layout.after(at);
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.buckets.capacity() * size_of::<Bucket>()
    }

    #[inline]
    fn layout(&self) -> Layout {
        Layout { secret: self.secret, buckets: self.buckets.len(), tag_mask: !self.segment_mask }
    }
}

#[derive(Clone, Copy)]
struct Layout {
    secret: u64,
    buckets: usize,
    tag_mask: u32,
}

impl Layout {
    /// The home bucket and the tag.
    #[inline]
    fn address(self, hash: EngineHash) -> (usize, u32) {
        let product = u128::from(hash.0 ^ self.secret) * 0x9e37_79b9_7f4a_7c15;
        let mixed = product as u64 ^ (product >> 64) as u64;
        let bucket = ((mixed >> 32) * self.buckets as u64) >> 32;
        (bucket as usize, mixed as u32 & self.tag_mask | USED)
    }

    fn after(self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets { 0 } else { bucket + 1 }
    }
}
