//! From an engine's hash to the segments that may have it.
//!
//! An entry is a 32-bit hint: a segment's number and some bits of the hash. The caller checks each
//! against the segment, so a stale one is harmless, and removing a block need not touch the table.
//! When it fills up, it is rebuilt from the blocks that are still known.
//!
//! A fleet's tables do not fit the processor's cache, and a miss for each block would cost more than
//! all the rest of a store. So new hints go to a log, and enter the table thousands at a time.

use std::hash::{BuildHasher, RandomState};

use kvatlas_events::EngineHash;

use super::segment::SegmentId;

const SLOTS: usize = 15;
/// Hints per bucket just after a rebuild, and when the next one is due.
const FRESH_LOAD: usize = 9;
const FULL_LOAD: usize = 13;
/// The log's length for each bucket, and in all. A search may have to read the whole of it.
const LOGGED_LOAD: usize = 2;
const MAX_LOGGED: usize = 8192;
/// No sound engine gives one hash to this many different blocks.
const MAX_NAMESAKES: usize = 64;
/// As many fingerprints as fill a cache line.
const STRIDE: usize = 32;

/// One cache line. What does not fit goes to the next bucket.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Bucket {
    used: u32,
    hints: [u32; SLOTS],
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// Where in the table it belongs, as a fraction.
    position: u32,
    hint: u32,
}

#[derive(Debug)]
pub(super) struct Locator {
    buckets: Vec<Bucket>,
    log: Vec<Entry>,
    /// Sixteen bits of each entry in the log, which are all that a search reads of most.
    fingerprints: Vec<u16>,
    hints: usize,
    scheme: Scheme,
}

#[derive(Clone, Copy, Debug)]
struct Scheme {
    /// The bits of a hint that hold the segment's number.
    segment_mask: u32,
    /// Engines' hashes follow from prompts, which clients choose.
    secret: u64,
}

impl Scheme {
    #[inline]
    fn entry(self, hash: EngineHash, segment: SegmentId) -> Entry {
        let product = u128::from(hash.0 ^ self.secret) * 0x9e37_79b9_7f4a_7c15;
        let mixed = product as u64 ^ (product >> 64) as u64;
        Entry { position: (mixed >> 32) as u32, hint: mixed as u32 & !self.segment_mask | segment }
    }
}

impl Default for Locator {
    fn default() -> Self {
        let scheme = Scheme { segment_mask: 0, secret: RandomState::new().hash_one(0) };
        Self { buckets: Vec::new(), log: Vec::new(), fingerprints: Vec::new(), hints: 0, scheme }
    }
}

impl Locator {
    /// Empties the table and sizes it for this many hashes and segments, with room to grow.
    pub(super) fn reset(&mut self, hashes: usize, segments: usize) {
        let buckets = hashes / FRESH_LOAD + 1;
        if !(buckets..=buckets + buckets / 8).contains(&self.buckets.capacity()) {
            // The old table goes first, so that the two never exist together.
            (self.buckets, self.log, self.fingerprints) = Default::default();
            self.buckets.reserve_exact(buckets + buckets / 16);
            self.log.reserve_exact(MAX_LOGGED.min(buckets * LOGGED_LOAD));
            self.fingerprints.reserve_exact(self.log.capacity());
        }
        self.buckets.clear();
        self.buckets.resize(self.buckets.capacity(), Bucket::default());
        self.log.clear();
        self.fingerprints.clear();
        self.hints = 0;
        self.scheme.segment_mask =
            u32::try_from((2 * segments.max(128)).next_power_of_two() - 1).unwrap_or(u32::MAX);
    }

    /// For a rebuild, which has the table in the processor's cache anyway. There must be room.
    pub(super) fn fill(&mut self, hashes: &[EngineHash], segment: SegmentId) {
        self.hints += hashes.len();
        let scheme = self.scheme;
        enter(&mut self.buckets, scheme, hashes.iter().map(|&hash| scheme.entry(hash, segment)));
    }

    /// Returns whether there was room. If not, the table must be rebuilt.
    #[inline]
    pub(super) fn insert(&mut self, hashes: &[EngineHash], segment: SegmentId) -> bool {
        if segment > self.scheme.segment_mask {
            return false;
        }
        let (scheme, logged) = (self.scheme, self.log.len());
        if logged + hashes.len() <= self.log.capacity() {
            self.log.extend(hashes.iter().map(|&hash| scheme.entry(hash, segment)));
            self.fingerprints.extend(self.log[logged..].iter().map(|entry| entry.position as u16));
            return true;
        }
        let has_room = self.has_room_for_log_and(hashes.len());
        if has_room {
            self.flush();
            self.fill(hashes, segment);
        }
        has_room
    }

    /// Empties the log, so that a search for an unknown hash is quick. Returns whether there was room.
    pub(super) fn flush(&mut self) -> bool {
        if !self.has_room_for_log_and(0) {
            return false;
        }
        if self.log.len() > self.buckets.len() {
            // Read in order, which the processor does ahead of time, the table costs less than line by line.
            std::hint::black_box(self.buckets.iter().fold(0, |any, bucket| any | bucket.used));
        }
        self.hints += self.log.len();
        self.fingerprints.clear();
        enter(&mut self.buckets, self.scheme, self.log.drain(..));
        true
    }

    fn has_room_for_log_and(&self, hashes: usize) -> bool {
        self.hints + self.log.len() + hashes <= self.buckets.len() * FULL_LOAD
    }

    pub(super) fn is_oversized_for(&self, hashes: usize) -> bool {
        self.buckets.len() > 64 + 4 * hashes / FRESH_LOAD
    }

    /// The first answer that `check` gives for a segment that may have `hash`.
    #[inline]
    pub(super) fn find<T>(
        &self,
        hash: EngineHash,
        mut check: impl FnMut(SegmentId) -> Option<T>,
    ) -> Option<T> {
        let (wanted, segment_mask) = (self.scheme.entry(hash, 0), self.scheme.segment_mask);
        let mut check =
            |hint: u32| if hint & !segment_mask == wanted.hint { check(hint & segment_mask) } else { None };
        // A decoded block's parent is among the newest, and an evicted block among the oldest.
        let mut strides = self.fingerprints.rchunks(STRIDE).zip(self.log.rchunks(STRIDE));
        let is_alike =
            |&(fingerprints, _): &(&[u16], &[Entry])| match <&[u16; STRIDE]>::try_from(fingerprints) {
                Ok(whole) => whole.iter().fold(false, |any, &other| any | (other == wanted.position as u16)),
                Err(_) => true,
            };
        let newest = strides.by_ref().take(2).filter(is_alike).flat_map(|(_, entries)| entries.iter().rev());
        let in_newest = newest.map(|entry| entry.hint).find_map(&mut check);
        in_newest.or_else(|| self.find_in_table(wanted, &mut check)).or_else(|| {
            strides
                .filter(is_alike)
                .find_map(|(_, entries)| entries.iter().find_map(|entry| check(entry.hint)))
        })
    }

    #[inline]
    fn find_in_table<T>(&self, wanted: Entry, mut check: impl FnMut(u32) -> Option<T>) -> Option<T> {
        let mut at = home(&self.buckets, wanted);
        loop {
            let Bucket { used, hints } = self.buckets.get(at)?;
            let found = hints[..*used as usize].iter().rev().find_map(|&hint| check(hint));
            if found.is_some() || (*used as usize) < SLOTS {
                return found;
            }
            at = after(&self.buckets, at);
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.buckets.capacity() * size_of::<Bucket>()
            + self.log.capacity() * (size_of::<Entry>() + size_of::<u16>())
    }
}

fn enter(buckets: &mut [Bucket], scheme: Scheme, entries: impl Iterator<Item = Entry>) {
    for entry in entries {
        let (mut at, mut namesakes) = (home(buckets, entry), 0);
        loop {
            let bucket = &mut buckets[at];
            if let Some(slot) = bucket.hints.get_mut(bucket.used as usize) {
                *slot = entry.hint;
                bucket.used += 1;
                break;
            }
            // An engine that repeats one hash must not build an ever longer overflow.
            namesakes +=
                bucket.hints.iter().filter(|&hint| (hint ^ entry.hint) & !scheme.segment_mask == 0).count();
            if namesakes >= MAX_NAMESAKES || bucket.hints.contains(&entry.hint) {
                break;
            }
            at = after(buckets, at);
        }
    }
}

#[inline]
fn home(buckets: &[Bucket], entry: Entry) -> usize {
    ((u64::from(entry.position) * buckets.len() as u64) >> 32) as usize
}

fn after(buckets: &[Bucket], at: usize) -> usize {
    if at + 1 == buckets.len() { 0 } else { at + 1 }
}
