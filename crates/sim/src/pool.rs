//! A prefix cache that behaves like vLLM's for a full-attention model.

use std::num::NonZeroU32;
use std::ops::Range;

use hashbrown::HashMap;
use kvatlas_events::{Attention, BatchWriter, EngineHash, Location};
use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A fixed number of blocks. Of those that no request has pinned, the least recently used is evicted first.
#[derive(Debug)]
pub struct BlockPool {
    block_size: NonZeroU32,
    capacity: usize,
    hash_seed: u64,
    medium: Option<&'static str>,
    /// Unbounded, since a request evicts only after it has pinned all its blocks.
    idle: LruCache<EngineHash, ()>,
    /// With the number of requests that use each.
    pinned: HashMap<EngineHash, u32>,
}

/// A sequence's tokens, with the hashes of as many of its blocks as a pool could hold.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    pub(crate) tokens: &'a [u32],
    pub(crate) hashes: &'a [EngineHash],
}

impl BlockPool {
    pub fn new(block_size: NonZeroU32, capacity: usize, hash_seed: u64) -> Self {
        Self {
            block_size,
            capacity,
            hash_seed,
            medium: None,
            idle: LruCache::unbounded(),
            pinned: HashMap::new(),
        }
    }

    pub(crate) fn in_cpu_memory(self) -> Self {
        Self { medium: Some("CPU"), ..self }
    }

    /// What a request with this prompt would report. The last token is always computed.
    pub fn cached_tokens(&self, prompt: &[u32]) -> usize {
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        self.held(&self.hashes(reusable)) * self.block_tokens()
    }

    /// Caches a finished request's tokens, and writes what that changes to `events`.
    pub fn admit(&mut self, tokens: &[u32], events: &mut BatchWriter) {
        self.admit_hashed(Blocks { tokens, hashes: &self.hashes(tokens) }, events);
    }

    pub(crate) fn admit_hashed(&mut self, blocks: Blocks, events: &mut BatchWriter) {
        let count = blocks.hashes.len().min(self.capacity);
        self.pin(blocks, 0..count, events);
        self.unpin(&blocks.hashes[..count]);
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn pinned_share(&self) -> f64 {
        self.pinned.len() as f64 / self.capacity as f64
    }

    /// How many of these it has, from the first on.
    pub(crate) fn held(&self, hashes: &[EngineHash]) -> usize {
        hashes.iter().take_while(|&hash| self.pinned.contains_key(hash) || self.idle.contains(hash)).count()
    }

    pub(crate) fn has_room_for(&self, hashes: &[EngineHash]) -> bool {
        let shared = hashes.partition_point(|hash| self.pinned.contains_key(hash));
        self.pinned.len() + hashes.len() - shared <= self.capacity
    }

    pub(crate) fn unpinned_blocks(&self) -> usize {
        self.capacity - self.pinned.len()
    }

    /// There must be room for them, and the blocks before them must be pinned.
    pub(crate) fn pin(
        &mut self,
        Blocks { tokens, hashes }: Blocks,
        range: Range<usize>,
        events: &mut BatchWriter,
    ) {
        let fresh = range.start + self.held(&hashes[range.clone()])..range.end;
        for &hash in &hashes[range] {
            self.idle.pop(&hash);
            *self.pinned.entry(hash).or_default() += 1;
        }
        let location = Location { medium: self.medium, ..Location::default() };
        while self.pinned.len() + self.idle.len() > self.capacity
            && let Some((evicted, ())) = self.idle.pop_lru()
        {
            events.removed(&[evicted], location);
        }
        if !fresh.is_empty() {
            let tokens = &tokens[fresh.start * self.block_tokens()..fresh.end * self.block_tokens()];
            let parent = hashes[..fresh.start].last().copied();
            events.stored(
                parent,
                &hashes[fresh],
                (tokens, self.block_size.get()),
                (location, Attention::Full),
            );
        }
    }

    /// They are freed from the end, so that a chain loses its tail first.
    pub(crate) fn unpin(&mut self, hashes: &[EngineHash]) {
        for &hash in hashes.iter().rev() {
            let users = self.pinned.entry(hash).or_insert(1);
            *users -= 1;
            if *users == 0 {
                self.pinned.remove(&hash);
                self.idle.put(hash, ());
            }
        }
    }

    pub(crate) fn block_tokens(&self) -> usize {
        self.block_size.get() as usize
    }

    pub(crate) fn hashes(&self, tokens: &[u32]) -> Vec<EngineHash> {
        block_hashes(tokens, self.block_size, self.hash_seed).collect()
    }
}

pub(crate) fn block_hashes(tokens: &[u32], size: NonZeroU32, seed: u64) -> impl Iterator<Item = EngineHash> {
    tokens.chunks_exact(size.get() as usize).scan(xxh3_64(&seed.to_le_bytes()), |parent, block| {
        *parent = xxh3_64_with_seed(bytemuck::cast_slice(block), *parent);
        Some(EngineHash(*parent))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_tail_is_evicted_first() {
        let mut pool = BlockPool::new(NonZeroU32::new(2).unwrap(), 5, 0);
        let (a, b, c) = ([1; 7], [2; 5], [3; 5]);
        for tokens in [&a[..], &b, &a, &c[..3]] {
            pool.admit(tokens, &mut BatchWriter::default());
        }
        assert_eq!([&a[..], &a[..6], &b, &c].map(|prompt| pool.cached_tokens(prompt)), [6, 4, 2, 2]);
    }
}
