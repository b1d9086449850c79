//! How busy targets have been of late.

use std::time::Duration;

use crate::target::Target;

/// The time in which a mean fades to a third.
const MEMORY_SECONDS: f32 = 30.0;

/// Fading means over time, for one target.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// The share of the time in which it prefills our requests.
    pub(crate) prefilling: f32,
    pub(crate) leases: f32,
    pub(crate) other_requests: f32,
}

impl Usage {
    pub(crate) fn follow(&mut self, now: Self, elapsed: Duration) {
        let gain = 1.0 - (-elapsed.as_secs_f32() / MEMORY_SECONDS).exp();
        self.prefilling += gain * (now.prefilling - self.prefilling);
        self.leases += gain * (now.leases - self.leases);
        self.other_requests += gain * (now.other_requests - self.other_requests);
    }
}

/// The healthy targets of a pool that compute prompts. Requests that only the engines report are taken to be like ours.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PoolUsage {
    /// The engines' requests for each that we know of, as when replicas share no leases.
    pub(crate) routers: f32,
    /// Those and the replicas that share leases, each of which is taken to hold as many requests as this one.
    pub(crate) queues: f32,
    /// The share of their time that they spend on prefill.
    pub(crate) utilisation: f32,
    /// The requests that wait for their first token now, here or in an engine, for each target.
    pub(crate) waiting: f32,
    /// The mean of those whose speed is known.
    pub(crate) tokens_per_second: f32,
    pub(crate) targets: usize,
    /// Those that have not been full are taken to be like the others. `None` until one has been.
    pub(crate) capacity_tokens: Option<u64>,
}

impl PoolUsage {
    pub(crate) fn of<'a>(
        targets: impl Iterator<Item = &'a Target> + Clone,
        held_requests: usize,
        replicas: usize,
    ) -> Self {
        let count = targets.clone().count();
        let sum = |part: fn(&Target) -> f32| targets.clone().map(part).sum::<f32>();
        let per_target = |total: f32| total / count.max(1) as f32;
        let routers =
            1.0 + sum(|it| it.books.usage.other_requests) / sum(|it| it.books.usage.leases).max(f32::EPSILON);
        let timed = sum(|it| f32::from(it.books.tokens_per_second() > 0.0));
        let capacities = targets.clone().filter_map(|it| it.capacity_tokens);
        Self {
            routers,
            queues: routers * replicas as f32,
            utilisation: (per_target(sum(|it| it.books.usage.prefilling)) * routers).min(1.0),
            waiting: per_target(sum(|it| it.books.prefills() as f32) + (held_requests * replicas) as f32)
                * routers,
            tokens_per_second: sum(|it| it.books.tokens_per_second()) / timed.max(1.0),
            targets: count,
            capacity_tokens: (capacities.clone().sum::<u64>() * count as u64)
                .checked_div(capacities.count() as u64),
        }
    }
}
