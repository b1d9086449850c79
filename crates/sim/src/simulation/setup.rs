//! The fleet and the timing model of a simulation.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub workers: NonZeroUsize,
    /// Of each worker.
    pub cache_tokens: usize,
    /// Of each worker's tier in CPU memory.
    pub offload_tokens: usize,
    pub block_size: NonZeroU32,
    /// The most that one step computes.
    pub step_tokens: usize,
    pub prefill_tokens_per_second: f64,
    pub offload_tokens_per_second: f64,
    pub output_token_time: Duration,
    /// What each token of the decoding requests' contexts adds to a step.
    pub context_token_time: Duration,
    /// The share by which each other request on a worker lengthens `output_token_time`.
    pub batch_slowdown: f64,
    pub event_delay: Duration,
    /// For the default policy. `None` turns its queue off.
    pub queue_timeout: Option<Duration>,
    /// Routers that take turns.
    pub replicas: NonZeroUsize,
    /// Otherwise they know of each other through the engines' load alone.
    pub shares_leases: bool,
    /// A request whose first token comes within it counts for the goodput.
    pub ttft_target: Duration,
    pub seed: u64,
}

impl Setup {
    /// What a worker can keep. Its offload tier holds a copy of what its GPU does.
    pub(super) fn room_tokens(&self) -> usize {
        self.cache_tokens.max(self.offload_tokens)
    }
}
