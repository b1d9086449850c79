//! No index: only the reads and writes that none can avoid. It is told every answer.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Duration;

use kvatlas_events::EngineHash;
use kvatlas_index::BlockKey;

use super::{Answer, Contender, keys_of, timed};
use crate::workload::{BLOCK_TOKENS, Store, WORKER_BLOCKS};

pub struct Floor {
    /// Each worker's keys and hashes, in the order that they came.
    rings: Vec<(VecDeque<BlockKey>, VecDeque<EngineHash>)>,
    matching: Vec<BlockKey>,
    truth: Answer,
}

impl Contender for Floor {
    fn new(workers: usize) -> Self {
        let ring = |_| (VecDeque::with_capacity(WORKER_BLOCKS), VecDeque::with_capacity(WORKER_BLOCKS));
        Self { rings: (0..workers).map(ring).collect(), matching: Vec::new(), truth: Answer::new() }
    }

    fn store(&mut self, stores: &[(Store, Vec<BlockKey>)]) -> Duration {
        timed(|| {
            for (store, keys) in stores {
                self.rings[store.worker].0.extend(keys);
                self.rings[store.worker].1.extend(store.blocks);
            }
        })
    }

    fn remove(&mut self, removals: &[(usize, &[EngineHash])]) -> Duration {
        timed(|| {
            for &(worker, removed) in removals {
                let (keys, hashes) = &mut self.rings[worker];
                black_box(
                    hashes.iter().zip(removed).fold(0, |sum, (held, removed)| sum | held.0 ^ removed.0),
                );
                keys.drain(..removed.len());
                hashes.drain(..removed.len());
            }
        })
    }

    fn foretell(&mut self, keys: &[BlockKey], truth: &[usize]) {
        self.matching = keys[..truth.iter().copied().max().unwrap_or(0)].to_vec();
        self.truth =
            (0..).zip(truth.iter().map(|&blocks| blocks as u32)).filter(|&(_, blocks)| blocks > 0).collect();
    }

    fn lookup(&mut self, keys: &[BlockKey], answer: &mut Answer) -> Duration {
        timed(|| {
            black_box(keys.iter().zip(&self.matching).fold(0, |sum, (asked, held)| sum | asked.0 ^ held.0));
            answer.extend(&self.truth);
        })
    }

    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration {
        timed(|| {
            black_box(keys_of(&tokens[..self.matching.len() * BLOCK_TOKENS]));
            answer.extend(&self.truth);
        })
    }
}
