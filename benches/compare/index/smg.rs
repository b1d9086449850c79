use std::time::Duration;

use kv_index::{ChainBlockMap, ChainIndex, ContentHash, SequenceHash, StoredBlock};
use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, KeySeed};

use super::{Answer, Contender, timed};
use crate::workload::{BLOCK_TOKENS, Store};

pub struct Chain {
    index: ChainIndex,
    maps: Vec<ChainBlockMap>,
}

impl Contender for Chain {
    fn new(workers: usize) -> Self {
        let index = ChainIndex::with_max_workers(workers);
        let intern = |worker: usize| {
            assert_eq!(
                index.intern_worker(&worker.to_string()).ok(),
                Some(worker as u32),
                "it takes 1,024 workers"
            );
            ChainBlockMap::new()
        };
        Self { maps: (0..workers).map(intern).collect(), index }
    }

    fn store(&mut self, stores: &[(Store, Vec<BlockKey>)]) -> Duration {
        let block = |(hash, key): (&EngineHash, &BlockKey)| StoredBlock {
            seq_hash: SequenceHash(hash.0),
            content_hash: ContentHash(key.0),
        };
        let blocks: Vec<Vec<_>> =
            stores.iter().map(|(store, keys)| store.blocks.iter().zip(keys).map(block).collect()).collect();
        timed(|| {
            for ((store, _), blocks) in stores.iter().zip(&blocks) {
                let (parent, map) =
                    (store.parent.map(|hash| SequenceHash(hash.0)), &mut self.maps[store.worker]);
                self.index
                    .apply_stored(store.worker as u32, blocks, parent, map)
                    .expect("the parent is held");
            }
        })
    }

    fn remove(&mut self, removals: &[(usize, &[EngineHash])]) -> Duration {
        let convert =
            |hashes: &[EngineHash]| hashes.iter().map(|hash| SequenceHash(hash.0)).collect::<Vec<_>>();
        let removals: Vec<_> = removals.iter().map(|&(worker, hashes)| (worker, convert(hashes))).collect();
        timed(|| {
            for (worker, hashes) in &removals {
                self.index.apply_removed(*worker as u32, hashes, &mut self.maps[*worker]);
            }
        })
    }

    fn lookup(&mut self, keys: &[BlockKey], answer: &mut Answer) -> Duration {
        let report = |worker, blocks| answer.push((worker, blocks));
        timed(|| _ = self.index.score_into(keys, |key| key.0, false, report))
    }

    /// With our hashing, which gives the same values faster than its own, and only as far as it walks.
    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration {
        let report = |worker, blocks| answer.push((worker, blocks));
        let key_of = |block: &[u32; BLOCK_TOKENS]| BlockKey::of_tokens(block, KeySeed::BASE).0;
        timed(|| _ = self.index.score_into(tokens.as_chunks().0, key_of, false, report))
    }
}
