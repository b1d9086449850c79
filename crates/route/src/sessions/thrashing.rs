//! Whether sessions lose their caches so much that holding some back pays.

use crate::usage::PoolUsage;

/// The time in which the sums fade to a third.
const MEMORY_SECONDS: f32 = 120.0;
/// Thrashing begins when so many tokens are computed again for each new one.
const LEAST_LOSS: f32 = 0.25;
/// Holding back pays only if sessions bring back so many tokens for each new one.
const LEAST_RETURN: f32 = 3.0;
/// A router that has a smaller part of the traffic would only delay its own clients.
const MOST_ROUTERS: f32 = 8.0;

/// The first three are fading sums.
#[derive(Debug, Default)]
pub(crate) struct Thrashing {
    pub(super) new_tokens: f32,
    pub(super) returned_tokens: f32,
    /// They had been computed for a live session, and no worker had them when it returned.
    pub(super) lost_tokens: f32,
    /// Of the sessions that have a request under way, or waiting for prefill.
    pub(super) needed_tokens: u64,
    /// Sessions lose their caches before they return, or would if none were held back.
    pub(crate) is_on: bool,
    /// A router that sees only some turns misses live sessions. The losses show by what factor.
    pub(crate) undercount: f32,
}

impl Thrashing {
    /// `is_holding` says that requests wait for room, which keeps the losses down.
    pub(super) fn review(&mut self, usage: &PoolUsage, is_holding: bool, seconds: f32) {
        let PoolUsage { routers, capacity_tokens, .. } = *usage;
        // Between two turns that it sees, a session grows by those that other routers see too.
        let new = self.new_tokens.max(1.0) / routers;
        // A session that returns at once is whole when it is scored, and loses its history while it waits.
        let overflows = capacity_tokens.is_some_and(|capacity| self.needed_tokens > capacity);
        let is_losing = self.lost_tokens > LEAST_LOSS * new || overflows || (self.is_on && is_holding);
        self.is_on = is_losing && self.returned_tokens > LEAST_RETURN * new && routers <= MOST_ROUTERS;
        self.undercount = 1.0 + (1.0 - routers.recip()) * self.lost_tokens / new;
        for sum in [&mut self.new_tokens, &mut self.returned_tokens, &mut self.lost_tokens] {
            *sum *= (-seconds / MEMORY_SECONDS).exp();
        }
    }
}
