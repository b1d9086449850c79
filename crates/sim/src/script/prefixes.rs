//! The prompts of a capture as a tree of blocks, which keeps of their tokens only which of them are equal.

use std::num::NonZeroU32;

use hashbrown::HashMap;
use kvatlas_events::EngineHash;

use crate::arrival::make_up;
use crate::pool::block_hashes;

/// A block, and so the prefix that it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Block(u32);

pub(super) struct Prefixes {
    pub(super) block_size: NonZeroU32,
    parents: Vec<Option<Block>>,
    /// Needed only while prompts are added.
    by_hash: HashMap<EngineHash, Block>,
}

impl Prefixes {
    pub(super) fn new(block_size: NonZeroU32) -> Self {
        Self { block_size, parents: Vec::new(), by_hash: HashMap::new() }
    }

    pub(super) fn blocks(&self) -> usize {
        self.parents.len()
    }

    /// Returns a prompt's whole blocks, and how many of them an earlier prompt had.
    pub(super) fn add(&mut self, tokens: &[u32]) -> (Vec<Block>, usize) {
        let before = self.blocks();
        let mut path = Vec::new();
        for hash in block_hashes(tokens, self.block_size, 0) {
            let block = *self.by_hash.entry(hash).or_insert_with(|| {
                self.parents.push(path.last().copied());
                Block(self.parents.len() as u32 - 1)
            });
            path.push(block);
        }
        let known = path.partition_point(|block| (block.0 as usize) < before);
        (path, known)
    }

    pub(super) fn close(&mut self) {
        self.by_hash = HashMap::new();
    }

    /// Made-up tokens, which are equal for equal prefixes.
    pub(super) fn tokens(&self, last: Option<Block>) -> Vec<u32> {
        let path: Vec<_> = std::iter::successors(last, |block| self.parents[block.0 as usize]).collect();
        let size = self.block_size.get() as usize;
        let mut tokens = vec![0; path.len() * size];
        for (chunk, block) in tokens.chunks_mut(size).zip(path.iter().rev()) {
            make_up(chunk, block.0.into());
            chunk[0] = block.0;
        }
        tokens
    }
}
