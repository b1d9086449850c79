//! One cache as large as all the workers' together, with no queue before it.

use kvatlas_events::BatchWriter;

use super::Setup;
use crate::{Arrival, BlockPool, Script};

pub struct Pooled {
    pool: BlockPool,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl Pooled {
    pub fn new(setup: &Setup) -> Self {
        let blocks =
            (setup.room_tokens() / setup.block_size.get() as usize).saturating_mul(setup.workers.get());
        Self { pool: BlockPool::new(setup.block_size, blocks, 0), prompt_tokens: 0, cached_tokens: 0 }
    }

    pub fn arrive(&mut self, arrival: &Arrival) {
        self.prompt_tokens += arrival.tokens.len();
        self.cached_tokens += self.pool.cached_tokens(&arrival.tokens);
        self.pool.admit(&[&arrival.tokens[..], &arrival.reply].concat(), &mut BatchWriter::default());
    }

    /// In the recorded order.
    pub fn replay(mut self, script: &Script) -> Self {
        script.warm_prefixes().for_each(|(_, tokens)| self.pool.admit(&tokens, &mut BatchWriter::default()));
        script.arrivals().for_each(|arrival| self.arrive(&arrival));
        self
    }

    pub fn hit_rate(&self) -> f64 {
        self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64
    }
}
