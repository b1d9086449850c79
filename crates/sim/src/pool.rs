//! A prefix cache that behaves like vLLM's for a full-attention model.

use std::num::NonZeroU32;

use kvatlas_events::{Attention, BatchWriter, EngineHash, Location};
use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A fixed number of blocks, the least recently used of which is evicted first.
#[derive(Debug)]
pub struct BlockPool {
    block_size: NonZeroU32,
    capacity: usize,
    hash_seed: u64,
    /// Unbounded, since a request evicts only after it has touched all its blocks.
    blocks: LruCache<EngineHash, ()>,
}

impl BlockPool {
    pub fn new(block_size: NonZeroU32, capacity: usize, hash_seed: u64) -> Self {
        Self { block_size, capacity, hash_seed, blocks: LruCache::unbounded() }
    }

    /// What a request with this prompt would report. The last token is always computed.
    pub fn cached_tokens(&self, prompt: &[u32]) -> usize {
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        self.hashes(reusable).take_while(|hash| self.blocks.contains(hash)).count() * self.block_tokens()
    }

    /// Caches a finished request's tokens, and writes what that changes to `events`.
    pub fn admit(&mut self, tokens: &[u32], events: &mut BatchWriter) {
        let hashes: Vec<_> = self.hashes(tokens).take(self.capacity).collect();
        let held = hashes.iter().take_while(|&hash| self.blocks.contains(hash)).count();
        // Freed from the end, so that a chain loses its tail first.
        for &hash in hashes.iter().rev() {
            self.blocks.put(hash, ());
        }
        while self.blocks.len() > self.capacity
            && let Some((evicted, ())) = self.blocks.pop_lru()
        {
            events.removed(&[evicted], Location::default());
        }
        if held < hashes.len() {
            let fresh = &tokens[held * self.block_tokens()..hashes.len() * self.block_tokens()];
            let (parent, group) = (hashes[..held].last().copied(), (Location::default(), Attention::Full));
            events.stored(parent, &hashes[held..], (fresh, self.block_size.get()), group);
        }
    }

    fn block_tokens(&self) -> usize {
        self.block_size.get() as usize
    }

    fn hashes(&self, tokens: &[u32]) -> impl Iterator<Item = EngineHash> {
        block_hashes(tokens, self.block_size, self.hash_seed)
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
