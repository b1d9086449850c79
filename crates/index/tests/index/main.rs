#![allow(clippy::unwrap_used)]

mod cases;
mod memory;
mod model;
mod rules;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, Claim, Geometry, Holding, Index, Placement, Scratch};

fn new_index() -> Arc<Index> {
    Arc::new(Index::new(Geometry { block_size: NonZeroU32::MIN, lookahead: 0, paired: false }))
}

/// Blocks from a prompt's start, with hashes that chain as an engine's do.
#[derive(Clone, Debug)]
struct Chain {
    keys: Vec<BlockKey>,
    hashes: Vec<EngineHash>,
}

impl Chain {
    fn seeded(seed: u64, keys: impl IntoIterator<Item = u64>) -> Self {
        let keys: Vec<_> = keys.into_iter().map(BlockKey).collect();
        let hashes = keys.iter().scan(BlockKey(seed), |state, key| {
            *state = state.unmatchable(key.0);
            Some(EngineHash(state.0))
        });
        Self { hashes: hashes.collect(), keys }
    }

    fn new(keys: impl IntoIterator<Item = u64>) -> Self {
        Self::seeded(0, keys)
    }

    fn claim(&self, holding: &mut Holding, blocks: Range<usize>, claim: Claim) -> Placement {
        let parent = blocks.start.checked_sub(1).map(|before| self.hashes[before]);
        holding.store(parent, &self.keys[blocks.clone()], &self.hashes[blocks], claim)
    }

    fn store(&self, holding: &mut Holding, blocks: Range<usize>) -> Placement {
        self.claim(holding, blocks, Claim::AnotherCopy)
    }

    /// Held blocks by holder, without the zeros.
    fn scores(&self, index: &Index) -> BTreeMap<u32, usize> {
        let mut scores = BTreeMap::new();
        let mut scratch = Scratch::default();
        drop(index.search_keys(&self.keys, &mut scratch));
        scratch.matches().for_each(|(holder, blocks)| {
            assert_eq!(scores.insert(holder.0, blocks), None, "{holder:?} was visited twice");
        });
        scores.retain(|_, blocks| *blocks > 0);
        scores
    }
}
