//! How old the blocks are that an engine evicts.
//!
//! A holding stamps its chains with its count of stored blocks. Samples of that count turn the
//! stamp of the last eviction into a time. Engines evict the least recently used first, so the
//! next to go is about as old.

use std::collections::VecDeque;
use std::time::Instant;

use kvatlas_index::Holding;

/// One turn of the cache has about this many samples.
const SAMPLES_PER_TURN: u64 = 64;
/// Past this every second one goes.
const MAX_SAMPLES: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Turnover {
    samples: VecDeque<(u64, Instant)>,
    pub(crate) evicted_last_used: Option<Instant>,
}

impl Turnover {
    pub(crate) fn observe(&mut self, holding: Option<&Holding>, now: Instant) {
        let stored = holding.map_or(0, Holding::blocks_stored);
        let sampled = self.samples.back().map(|&(count, _)| count);
        if sampled.is_some_and(|sampled| sampled > stored) {
            *self = Self::default();
        }
        let Some(holding) = holding else { return };
        if sampled.is_none_or(|sampled| stored > sampled + holding.held_blocks() as u64 / SAMPLES_PER_TURN) {
            self.samples.push_back((stored, now));
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples = self.samples.iter().rev().step_by(2).rev().copied().collect();
        }
        self.evicted_last_used = holding.newest_evicted_stamp().map(|stamp| {
            while self.samples.len() > 1 && self.samples[0].0 < stamp {
                self.samples.pop_front();
            }
            self.samples.front().map_or(now, |&(_, time)| time)
        });
    }
}
