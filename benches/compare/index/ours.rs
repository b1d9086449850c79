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
        let index = Arc::new(Index::new(Geometry::plain(block_size)));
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
        timed(|| {
            self.index
                .lookup(keys, &mut self.scratch, |holder, blocks| answer.push((holder.0 as usize, blocks)))
        })
    }

    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration {
        let visit = |holder: HolderId, blocks| answer.push((holder.0 as usize, blocks));
        timed(|| {
            self.index.search(
                &Prompt { tokens, ..Prompt::default() },
                MediaForm::Placed,
                &mut self.scratch,
                visit,
            )
        })
    }
}
