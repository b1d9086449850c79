//! Who waits and why, and how full each model's workers are.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::{Reason, Status};
use crate::target::Pool;
use crate::{FlowKey, Returned, Router};

/// Work that waits counts as if it had to be done within this time.
const CATCH_UP_SECONDS: f32 = 30.0;

/// One model's workers.
#[derive(Clone, Debug, Serialize)]
pub struct QueueReport {
    pub model: String,
    /// The demand for prefill or for cache, whichever is greater, as a share of what the workers can give.
    pub saturation: f32,
    /// Requests wait for room, or would.
    pub is_thrashing: bool,
    pub live_sessions: u64,
    pub live_tokens: u64,
    /// `None` until some worker's cache has been full.
    pub capacity_tokens: Option<u64>,
    /// The ranks that compute prompts and are not unhealthy.
    pub ranks: usize,
    pub returned: Returned,
    /// What the caches would have to hold to keep the sessions that were last lost, or those that wait for room.
    pub needed_tokens: u64,
    /// For how long an idle session counts as live.
    pub horizon_seconds: f32,
    /// The highest class first.
    pub waiting: Vec<FlowReport>,
}

/// The requests of one flow that wait for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct FlowReport {
    #[serde(flatten)]
    pub flow: FlowKey,
    pub reason: Reason,
    pub requests: u64,
    pub longest_wait_seconds: f32,
}

impl Router {
    /// In the order of the models' names.
    pub fn queue_reports(&self, now: Instant) -> Vec<QueueReport> {
        let state = self.state.lock();
        let mut waiting = BTreeMap::<_, BTreeMap<_, FlowReport>>::new();
        for waiter in state.queue.waiters.values().filter(|it| it.status == Status::InLane) {
            let (flow, reason) = (&waiter.flow, waiter.hold.lane.reason);
            let key = (std::cmp::Reverse(flow.priority), &flow.tenant, reason);
            let new = || FlowReport { flow: flow.clone(), reason, requests: 0, longest_wait_seconds: 0.0 };
            let report = waiting.entry(waiter.pool).or_default().entry(key).or_insert_with(new);
            report.requests += 1;
            report.longest_wait_seconds =
                report.longest_wait_seconds.max(now.saturating_duration_since(waiter.since).as_secs_f32());
        }
        let report = |(model, &key): (&String, &usize)| {
            let pool = &state.pools[key];
            QueueReport {
                model: model.clone(),
                saturation: pool.saturation(),
                is_thrashing: pool.sessions.thrashing.is_on,
                live_sessions: pool.sessions.live_sessions,
                live_tokens: pool.sessions.all_live_tokens(),
                capacity_tokens: pool.usage.capacity_tokens,
                ranks: pool.usage.targets,
                returned: pool.sessions.returns.recent(now),
                needed_tokens: pool.demand_tokens().max(pool.sessions.returns.needed_tokens().unwrap_or(0)),
                horizon_seconds: pool.sessions.horizon.as_secs_f32(),
                waiting: waiting.remove(&key).unwrap_or_default().into_values().collect(),
            }
        };
        let mut reports: Vec<_> = state.models.iter().map(report).collect();
        reports.sort_unstable_by(|a, b| a.model.cmp(&b.model));
        reports
    }
}

impl Pool {
    /// Of the live sessions, and of those that wait for room.
    fn demand_tokens(&self) -> u64 {
        let (_, to_place) = self.lanes.total(Reason::Room);
        self.sessions.all_live_tokens() + (to_place as f32 * self.usage.queues) as u64
    }

    fn saturation(&self) -> f32 {
        let speed = self.usage.tokens_per_second * self.usage.targets as f32;
        let (_, to_compute) = self.lanes.total(Reason::Prefill);
        let backlog =
            if speed > 0.0 { to_compute as f32 * self.usage.queues / speed / CATCH_UP_SECONDS } else { 0.0 };
        let demand = self.demand_tokens();
        let of_cache =
            self.usage.capacity_tokens.map_or(0.0, |capacity| demand as f32 / capacity.max(1) as f32);
        of_cache.max(self.usage.utilisation + backlog)
    }
}
