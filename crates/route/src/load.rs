//! The work that one target has been given, by this router and by others.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::usage::Usage;

/// An engine's report counts for this long.
const REPORT_LIFETIME: Duration = Duration::from_secs(15);
/// A prefill whose end nobody reports stops counting after this long.
const PREFILL_LIFETIME: Duration = Duration::from_secs(120);
/// How much of what was learned of a target's speed outlasts one more prefill.
const SPEED_MEMORY: f64 = 0.95;
/// However long the oldest prefill has run, this share of it is taken to be left.
const LEAST_LEFT: f32 = 0.1;
/// No engine tells its step budget. A full step is taken to be so many tokens, or so many seconds' if that is more.
const LEAST_STEP_TOKENS: f32 = 8192.0;
const LEAST_STEP_SECONDS: f32 = 0.5;
/// A prefill whose end is hidden is surely over after so many times its expected time, and a second.
const OVERDUE_FACTOR: f32 = 2.0;
/// The events show whole blocks only.
const STORED_SHARE: f32 = 0.9;
/// The most that a request is taken to generate between two upkeeps.
const DECODED_TOKENS: u64 = 128;
/// For a request to show in the engine's report.
const REPORT_LAG: Duration = Duration::from_millis(250);

/// What an engine says about one rank. It includes the requests of every router.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineLoad {
    pub running: u32,
    pub waiting: u32,
    /// What the waiting requests have to compute, if the engine tells.
    pub waiting_tokens: Option<u64>,
    /// The size of its cache, if the engine tells and is not known to have another tier.
    pub capacity_tokens: Option<u64>,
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
    /// No first token will tell its end.
    is_hidden: bool,
}

impl Prefill {
    fn is_overdue(&self, began: Instant, tokens_per_second: f32, now: Instant) -> bool {
        let seconds = now.saturating_duration_since(began).as_secs_f32() - 1.0;
        seconds * tokens_per_second > OVERDUE_FACTOR * self.tokens as f32
    }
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
    /// By that report.
    has_waiting: bool,
    /// The events' count at the last upkeep, and what of it no ended prefill accounts for.
    stored_tokens: u64,
    unclaimed_tokens: u64,
    /// What the events may yet show of the prefills that were booked.
    expected_tokens: u64,
    /// At the last upkeep, or booked since.
    recent_leases: u32,
    /// Since its last report, its events have shown more than our requests account for.
    has_stored_for_others: bool,
    pub(crate) usage: Usage,
    last_upkeep: Option<Instant>,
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

    pub(crate) fn tokens_per_second(&self) -> f32 {
        self.tokens_per_second
    }

    /// The time that its waiting prefill will take, if its speed is known.
    pub(crate) fn backlog(&self, now: Instant) -> Option<Duration> {
        Duration::try_from_secs_f32(self.load(now).queued_tokens as f32 / self.tokens_per_second).ok()
    }

    /// Whether it has a full step of prefill waiting. Other routers' requests do not count, or they could starve ours.
    pub(crate) fn is_busy(&self, now: Instant) -> bool {
        let step = LEAST_STEP_TOKENS.max(self.tokens_per_second * LEAST_STEP_SECONDS);
        let Some((oldest, since)) = self.prefills.front().zip(self.busy_since) else { return false };
        let done = now.saturating_duration_since(since).as_secs_f32() * self.tokens_per_second;
        // Unless the engine says otherwise it is taken to keep its pace, so that a lost request holds up no others.
        let done = if self.has_waiting { done.min(oldest.tokens as f32) } else { done };
        let is_known = !oldest.is_hidden || self.tokens_per_second > 0.0 || self.has_waiting;
        is_known && self.prefill_tokens as f32 - done >= step
    }

    pub(crate) fn book(&mut self, lease: u64, tokens: u32, is_hidden: bool, now: Instant) {
        self.leases += 1;
        self.recent_leases += 1;
        self.expected_tokens += u64::from(tokens);
        self.prefill_tokens += u64::from(tokens);
        self.prefills.push_back(Prefill { lease, tokens, booked: now, is_hidden });
        self.busy_since.get_or_insert(now);
    }

    /// Only a prefill that `has_run` says anything about the target's speed.
    pub(crate) fn end_prefill(&mut self, lease: u64, has_run: bool, now: Instant) {
        let found = self.prefills.binary_search_by_key(&lease, |prefill| prefill.lease).ok();
        let Some(Prefill { tokens, mut booked, .. }) = found.and_then(|at| self.prefills.remove(at)) else {
            return;
        };
        let mut tokens = u64::from(tokens);
        // Engines prefill in the order of arrival.
        let speed = self.tokens_per_second;
        while let Some(earlier) = self.prefills.pop_front_if(|it| {
            has_run && it.lease < lease && (it.is_hidden || it.is_overdue(it.booked, speed, now))
        }) {
            if earlier.is_hidden {
                tokens += u64::from(earlier.tokens);
                booked = booked.min(earlier.booked);
            } else {
                self.prefill_tokens -= u64::from(earlier.tokens);
            }
        }
        self.prefill_tokens -= tokens;
        self.unclaimed_tokens = self.unclaimed_tokens.saturating_sub(tokens).min(self.prefill_tokens);
        let Some(since) = self.busy_since else { return };
        if has_run {
            let seconds = now.saturating_duration_since(since.max(booked)).as_secs_f64();
            self.timed_tokens = self.timed_tokens * SPEED_MEMORY + tokens as f64;
            self.timed_seconds = self.timed_seconds * SPEED_MEMORY + seconds;
            self.tokens_per_second = (self.timed_tokens / self.timed_seconds.max(f64::EPSILON)) as f32;
        }
        let next_began = if has_run || found == Some(0) { now } else { since };
        self.busy_since = (!self.prefills.is_empty()).then_some(next_began);
    }

    pub(crate) fn is_prefilling(&self) -> bool {
        !self.prefills.is_empty() || self.other_requests > 0
    }

    #[inline]
    pub(crate) fn has_prefill(&self) -> bool {
        self.prefill_tokens + self.other_tokens > 0
    }

    pub(crate) fn prefills(&self) -> usize {
        self.prefills.len()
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
        self.has_stored_for_others = false;
        self.has_waiting = load.waiting > 0;
        // With none waiting, only the latest to arrive can still be in its prefill.
        while !self.has_waiting
            && self.prefills.get(1).is_some_and(|next| next.booked + REPORT_LAG <= now)
            && let Some(lease) = self.hidden_prefill().map(|it| it.lease)
        {
            self.end_prefill(lease, false, now);
        }
    }

    /// Whether the engine's next report may say something that the leases do not.
    pub(crate) fn wants_report(&self, now: Instant) -> bool {
        let is_late = |(oldest, since): (&Prefill, Instant)| {
            oldest.is_overdue(since, self.tokens_per_second.max(LEAST_STEP_TOKENS), now)
        };
        self.other_requests > 0
            || self.has_stored_for_others
            || self.has_waiting
            || self.prefills.len() > 1
            || self.prefills.front().zip(self.busy_since).is_some_and(is_late)
    }

    /// The oldest, if no first token will end it.
    fn hidden_prefill(&self) -> Option<&Prefill> {
        self.prefills.front().filter(|it| it.is_hidden)
    }

    /// `stored_tokens` is the count in the target's events.
    pub(crate) fn upkeep(&mut self, stored_tokens: u64, now: Instant) {
        let stored = stored_tokens.saturating_sub(std::mem::replace(&mut self.stored_tokens, stored_tokens));
        let decoded = DECODED_TOKENS * u64::from(std::mem::replace(&mut self.recent_leases, self.leases));
        self.has_stored_for_others |= stored > self.expected_tokens + decoded;
        self.expected_tokens = self.prefill_tokens.max(self.expected_tokens.saturating_sub(stored) / 2);
        self.unclaimed_tokens = self.prefill_tokens.min(self.unclaimed_tokens + stored);
        while let Some((prefill @ &Prefill { lease, tokens, .. }, since)) =
            self.hidden_prefill().zip(self.busy_since)
        {
            let is_stored = self.unclaimed_tokens as f32 >= tokens as f32 * STORED_SHARE;
            let is_overdue = !self.has_waiting && prefill.is_overdue(since, self.tokens_per_second, now);
            if !is_stored && !is_overdue {
                break;
            }
            self.end_prefill(lease, is_stored, now);
        }
        self.expire(now);
        let elapsed =
            self.last_upkeep.replace(now).map_or(Duration::ZERO, |last| now.saturating_duration_since(last));
        let usage = Usage {
            prefilling: f32::from(self.prefill_tokens > 0),
            leases: self.leases as f32,
            other_requests: self.other_requests as f32,
        };
        self.usage.follow(usage, elapsed);
    }

    fn expire(&mut self, now: Instant) {
        if self.reported.take_if(|at| now.saturating_duration_since(*at) >= REPORT_LIFETIME).is_some() {
            (self.other_requests, self.other_tokens, self.has_waiting) = (0, 0, false);
        }
        while let Some(&Prefill { lease, booked, .. }) = self.prefills.front()
            && now.saturating_duration_since(booked) >= PREFILL_LIFETIME
        {
            self.end_prefill(lease, false, now);
        }
    }
}
