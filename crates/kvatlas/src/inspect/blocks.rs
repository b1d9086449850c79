//! The lives of a capture's blocks, and what they share.
//!
//! Only GPU blocks of a stream's first cache group count. Memory grows with the blocks that are
//! cached at one time, and not with the capture.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use kvatlas_events::{EngineHash, Event, Location, Stored};
use kvatlas_fleet::{BlockKey, block_keys};
use serde::Serialize;

const HOTTEST: usize = 10;
/// A lifetime is known to within 2%.
const BUCKETS_PER_E: f64 = 50.0;

/// A block's content with all before it, the same on every worker of a model.
type PrefixId = u64;

/// The engine's own, since replayed batches all arrive at once.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub(super) seconds: f64,
    /// An earlier recording had this batch too, and it was counted then.
    pub(super) is_repeated: bool,
}

struct Block {
    prefix: Option<PrefixId>,
    copies: u32,
    since: f64,
}

#[derive(Default)]
struct Cache {
    group: Option<u32>,
    blocks: HashMap<EngineHash, Block>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Prefix {
    #[serde(serialize_with = "as_hex")]
    pub(super) id: PrefixId,
    pub(super) tokens: u64,
    /// Stores that went on from it, each of which was a request that hit it.
    pub(super) continuations: u64,
    pub(super) most_streams: u32,
    #[serde(skip)]
    streams: u32,
}

fn as_hex<S: serde::Serializer>(id: &PrefixId, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{id:016x}"))
}

/// In seconds, of the blocks that were evicted.
#[derive(Default, Serialize)]
pub(super) struct Lifetimes {
    pub(super) evicted_blocks: u64,
    pub(super) p10: Option<f64>,
    pub(super) p50: Option<f64>,
    pub(super) p90: Option<f64>,
}

/// When the streams together held the most.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Duplication {
    pub(super) blocks: u64,
    pub(super) distinct_blocks: u64,
}

#[derive(Default)]
pub(super) struct Blocks {
    caches: HashMap<usize, Cache>,
    prefixes: HashMap<PrefixId, Prefix>,
    /// The hottest of those that no stream holds any more.
    gone: Vec<Prefix>,
    held: u64,
    pub(super) duplication: Duplication,
    lifetime_buckets: Vec<u64>,
    keys: Vec<BlockKey>,
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Blocks {
    pub(super) fn apply(&mut self, track: usize, model: &str, event: &Event, now: Clock) {
        match event {
            Event::Stored(stored) if self.counts(track, stored.location) => {
                self.store(track, model, stored, now)
            }
            Event::Removed(removed) if self.counts(track, removed.location) => {
                removed.hashes.iter().for_each(|hash| self.remove(track, hash, now));
            }
            Event::Cleared => self.clear(track),
            _ => {}
        }
    }

    pub(super) fn clear(&mut self, track: usize) {
        let blocks = self.caches.remove(&track).unwrap_or_default().blocks;
        blocks.into_values().for_each(|block| self.release(block.prefix));
    }

    pub(super) fn clear_all(&mut self) {
        self.caches.keys().copied().collect::<Vec<_>>().into_iter().for_each(|track| self.clear(track));
    }

    fn counts(&mut self, track: usize, at: Location) -> bool {
        at.medium.is_none()
            && *self.caches.entry(track).or_default().group.get_or_insert(at.group) == at.group
    }

    fn store(&mut self, track: usize, model: &str, stored: &Stored, now: Clock) {
        block_keys(stored, &mut self.keys);
        let blocks = &mut self.caches.entry(track).or_default().blocks;
        let parent = match stored.parent {
            None => Some((hash_of(model), 0)),
            Some(hash) => blocks.get(&hash).and_then(|it| self.prefixes.get_mut(&it.prefix?)).map(|prefix| {
                prefix.continuations += u64::from(!now.is_repeated);
                (prefix.id, prefix.tokens)
            }),
        };
        let mut chain = parent.filter(|_| stored.is_dense());
        for (at, &hash) in stored.hashes.iter().enumerate() {
            chain = chain
                .zip(self.keys.get(at))
                .map(|((id, tokens), key)| (hash_of((id, key.0)), tokens + u64::from(stored.block_size)));
            let block = blocks.entry(hash).or_insert(Block {
                prefix: chain.unzip().0,
                copies: 0,
                since: now.seconds,
            });
            block.copies = block.copies.saturating_add(1);
            if let (1, Some((id, tokens))) = (block.copies, chain) {
                let prefix = self.prefixes.entry(id).or_insert(Prefix { id, tokens, ..Prefix::default() });
                prefix.streams += 1;
                prefix.most_streams = prefix.most_streams.max(prefix.streams);
                self.held += 1;
            }
        }
        if self.held >= self.duplication.blocks {
            self.duplication = Duplication { blocks: self.held, distinct_blocks: self.prefixes.len() as u64 };
        }
    }

    fn remove(&mut self, track: usize, hash: &EngineHash, now: Clock) {
        let blocks = &mut self.caches.entry(track).or_default().blocks;
        let Some(block) = blocks.get_mut(hash) else { return };
        block.copies -= 1;
        if let (0, prefix, since) = (block.copies, block.prefix, block.since) {
            blocks.remove(hash);
            let bucket =
                (((now.seconds - since).clamp(0.0, 1e9) * 1e3).ln_1p() * BUCKETS_PER_E).round() as usize;
            self.lifetime_buckets.resize(self.lifetime_buckets.len().max(bucket + 1), 0);
            self.lifetime_buckets[bucket] += u64::from(!now.is_repeated);
            self.release(prefix);
        }
    }

    fn release(&mut self, id: Option<PrefixId>) {
        let Some(prefix) = id.and_then(|id| self.prefixes.get_mut(&id)) else { return };
        prefix.streams -= 1;
        self.held -= 1;
        if let last @ Prefix { streams: 0, .. } = *prefix {
            self.prefixes.remove(&last.id);
            self.gone.extend((last.continuations > 0).then_some(last));
            if self.gone.len() > 1000 * HOTTEST {
                self.gone = hottest(std::mem::take(&mut self.gone), 100 * HOTTEST);
            }
        }
    }

    pub(super) fn hottest(&self) -> Vec<Prefix> {
        hottest(self.gone.iter().chain(self.prefixes.values()).copied(), HOTTEST)
    }

    pub(super) fn lifetimes(&self) -> Lifetimes {
        let evicted_blocks: u64 = self.lifetime_buckets.iter().sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let bucket = self.lifetime_buckets.iter().position(|count| {
                seen += count;
                seen * 100 >= evicted_blocks * percent
            })?;
            Some((bucket as f64 / BUCKETS_PER_E).exp_m1().round() / 1e3)
        };
        Lifetimes { evicted_blocks, p10: percentile(10), p50: percentile(50), p90: percentile(90) }
    }
}

/// A prefix may have come and gone several times.
fn hottest(prefixes: impl IntoIterator<Item = Prefix>, count: usize) -> Vec<Prefix> {
    let mut merged = HashMap::<PrefixId, Prefix>::new();
    for prefix in prefixes.into_iter().filter(|prefix| prefix.continuations > 0) {
        let sum = merged.entry(prefix.id).or_insert(Prefix { continuations: 0, ..prefix });
        sum.continuations += prefix.continuations;
        sum.most_streams = sum.most_streams.max(prefix.most_streams);
    }
    let mut merged: Vec<_> = merged.into_values().collect();
    merged.sort_by_key(|prefix| (Reverse((prefix.continuations, prefix.tokens)), prefix.id));
    merged.truncate(count);
    merged
}
