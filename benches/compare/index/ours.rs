use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, Claim, Geometry, HolderId, Holding, Index, MediaForm, Prompt, Scratch};

use super::{Answer, Contender, timed};
use crate::workload::{BLOCK_TOKENS, Store};

/// What the service gives a stream without offload tiers.
const GRACE_BLOCKS: u64 = 256;

pub struct Kvatlas {
    index: Arc<Index>,
    holdings: Vec<Holding>,
    scratch: Scratch,
}

impl Contender for Kvatlas {
    fn new(workers: usize) -> Self {
        let block_size = NonZeroU32::new(BLOCK_TOKENS as u32).expect("not zero");
        let index = Arc::new(Index::new(Geometry { block_size, lookahead: 0, paired: false }));
        let holdings = (0..workers as u32).map(|id| Holding::new(index.clone(), HolderId(id))).collect();
        Self { index, holdings, scratch: Scratch::default() }
    }

    fn store(&mut self, stores: &[(Store, Vec<BlockKey>)]) -> Duration {
        timed(|| {
            for (store, keys) in stores {
                let holding = &mut self.holdings[store.worker];
                holding.store(store.parent, keys, store.blocks, Claim::AnotherCopy);
                holding.settle(GRACE_BLOCKS, |_| false);
            }
        })
    }

    fn remove(&mut self, removals: &[(usize, &[EngineHash])]) -> Duration {
        timed(|| {
            for &(worker, hashes) in removals {
                self.holdings[worker].remove(hashes);
                self.holdings[worker].settle(GRACE_BLOCKS, |_| false);
            }
        })
    }

    fn lookup(&mut self, keys: &[BlockKey], answer: &mut Answer) -> Duration {
        let took = timed(|| drop(self.index.search_keys(keys, &mut self.scratch)));
        answer.extend(self.scratch.matches().map(|(holder, blocks)| (holder.0, blocks as u32)));
        took
    }

    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration {
        let prompt = Prompt { tokens, ..Prompt::default() };
        let took = timed(|| drop(self.index.search(&prompt, MediaForm::Placed, &mut self.scratch)));
        answer.extend(self.scratch.matches().map(|(holder, blocks)| (holder.0, blocks as u32)));
        took
    }
}
