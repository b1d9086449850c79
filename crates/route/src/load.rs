//! The work that one target has been given, by this router and by others.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::Serialize;

/// An engine's report counts for this long.
const REPORT_LIFETIME: Duration = Duration::from_secs(15);
/// A prefill whose end nobody reports stops counting after this long.
const PREFILL_LIFETIME: Duration = Duration::from_secs(120);
/// How much of what was learned of a target's speed outlasts one more prefill.
const SPEED_MEMORY: f64 = 0.95;
/// However long the oldest prefill has run, this share of it is taken to be left.
const LEAST_LEFT: f32 = 0.1;

/// What an engine says about one rank. It includes the requests of every router.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineLoad {
    pub running: u32,
    pub waiting: u32,
    /// What the waiting requests have to compute, if the engine tells.
    pub waiting_tokens: Option<u64>,
}

/// A target's load at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Load {
    /// This router's, and those that its peers share.
    pub leases: u32,
    /// What the engine reports beyond those.
    pub other_requests: u32,
    /// An estimate of the prompt tokens that are still to be computed, for all of them.
    pub queued_tokens: u64,
}

#[derive(Debug)]
struct Prefill {
    lease: u64,
    tokens: u32,
    booked: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Books {
    leases: u32,
    /// In the order of their leases.
    prefills: VecDeque<Prefill>,
    prefill_tokens: u64,
    /// When the oldest prefill is taken to have begun.
    busy_since: Option<Instant>,
    /// Fading sums over finished prefills.
    timed_tokens: f64,
    timed_seconds: f64,
    tokens_per_second: f32,
    other_requests: u32,
    other_tokens: u64,
    reported: Option<Instant>,
}

impl Books {
    /// Without our own prefills.
    #[inline]
    pub(crate) fn least_load(&self) -> Load {
        Load { leases: self.leases, other_requests: self.other_requests, queued_tokens: self.other_tokens }
    }

    #[inline]
    pub(crate) fn load(&self, now: Instant) -> Load {
        let done = self.prefills.front().zip(self.busy_since).map_or(0.0, |(oldest, since)| {
            let done = now.saturating_duration_since(since).as_secs_f32() * self.tokens_per_second;
            done.min(oldest.tokens as f32 * (1.0 - LEAST_LEFT))
        });
        Load {
            leases: self.leases,
            other_requests: self.other_requests,
            queued_tokens: self.prefill_tokens.saturating_sub(done as u64).saturating_add(self.other_tokens),
        }
    }

    pub(crate) fn book(&mut self, lease: u64, tokens: u32, now: Instant) {
        self.leases += 1;
        self.prefill_tokens += u64::from(tokens);
        self.prefills.push_back(Prefill { lease, tokens, booked: now });
        self.busy_since.get_or_insert(now);
    }

    /// Only a prefill that `has_run` says anything about the target's speed.
    pub(crate) fn end_prefill(&mut self, lease: u64, has_run: bool, now: Instant) {
        let found = self.prefills.binary_search_by_key(&lease, |prefill| prefill.lease).ok();
        let Some(Prefill { tokens, .. }) = found.and_then(|at| self.prefills.remove(at)) else { return };
        self.prefill_tokens -= u64::from(tokens);
        let Some(since) = self.busy_since else { return };
        if has_run {
            let seconds = now.saturating_duration_since(since).as_secs_f64();
            self.timed_tokens = self.timed_tokens * SPEED_MEMORY + f64::from(tokens);
            self.timed_seconds = self.timed_seconds * SPEED_MEMORY + seconds;
            self.tokens_per_second = (self.timed_tokens / self.timed_seconds.max(f64::EPSILON)) as f32;
        }
        let next_began = if has_run || found == Some(0) { now } else { since };
        self.busy_since = (!self.prefills.is_empty()).then_some(next_began);
    }

    pub(crate) fn is_prefilling(&self) -> bool {
        !self.prefills.is_empty() || self.other_requests > 0
    }

    pub(crate) fn has_leases(&self) -> bool {
        self.leases > 0
    }

    pub(crate) fn release(&mut self) {
        self.leases = self.leases.saturating_sub(1);
    }

    /// Keeps what the report shows beyond our own leases. Those are left to the leases, which are
    /// newer. A request whose length is not told is taken to need `usual_tokens`.
    pub(crate) fn report(&mut self, load: EngineLoad, usual_tokens: f32, now: Instant) {
        self.other_requests = load.running.saturating_add(load.waiting).saturating_sub(self.leases);
        // One of our prefills is running. Any that waits shows that some prefill runs before it.
        let in_prefill = if load.waiting > 0 { load.waiting.saturating_add(1) } else { 0 };
        let others = in_prefill.saturating_sub(self.prefills.len() as u32).min(self.other_requests);
        self.other_tokens = match load.waiting_tokens {
            Some(tokens) if self.other_requests > 0 => tokens.saturating_sub(self.prefill_tokens),
            _ => (others as f32 * usual_tokens) as u64,
        };
        self.reported = Some(now);
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        if self.reported.take_if(|at| now.saturating_duration_since(*at) >= REPORT_LIFETIME).is_some() {
            (self.other_requests, self.other_tokens) = (0, 0);
        }
        while let Some(&Prefill { lease, booked, .. }) = self.prefills.front()
            && now.saturating_duration_since(booked) >= PREFILL_LIFETIME
        {
            self.end_prefill(lease, false, now);
        }
    }
}
