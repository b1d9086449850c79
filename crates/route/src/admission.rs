//! Whether a request is sent now or held. `docs/queue.md` gives the reasons.

use std::time::Instant;

use kvatlas_fleet::Stream;

use crate::decision::{Chooser, Question, Selection};
use crate::prediction::Predictions;
use crate::queue::{Call, Hold, LaneId, Reason};
use crate::sessions::Turn;
use crate::target::Pool;
use crate::{Demand, FlowKey, Profile, RouteError};

/// The share of a cache that live sessions may fill. They grow, and ended ones lie between them.
const FILL: f32 = 0.9;
/// A session that has lost more of its history waits for room like a new one.
const MOST_MISSING: f32 = 0.125;
/// A prompt is never held for room if it is shorter than this, and than that share of a cache.
const SMALL_TOKENS: u64 = 4096;
const SMALL_SHARE: u64 = 128;

/// At its timeout a request is not sent to a worker with more prefill waiting than this share of that time.
const BACKLOG_SHARE: u32 = 4;

/// Why a request is not booked.
pub(crate) enum Obstacle {
    Error(RouteError),
    Hold(Hold),
}

impl Obstacle {
    pub(crate) fn is_lack_of_workers(&self) -> bool {
        matches!(self, Self::Error(RouteError::NoCandidate | RouteError::NoneHealthy))
    }
}

impl From<RouteError> for Obstacle {
    fn from(error: RouteError) -> Self {
        Self::Error(error)
    }
}

/// A request that may wait.
pub(crate) struct Admission<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) chooser: &'a mut Chooser,
    pub(crate) predictions: &'a Predictions,
    pub(crate) question: &'a Question<'a>,
    pub(crate) flow: &'a FlowKey,
    pub(crate) turn: Option<&'a Turn>,
    /// `None` for one that has just arrived.
    pub(crate) call: Option<Call>,
}

impl Admission<'_> {
    /// `best` is where it would go without a queue.
    pub(crate) fn decide(mut self, best: Selection) -> Result<Selection, Obstacle> {
        let (pool, now) = (self.pool, self.question.now);
        if let Some(call) = self.call.filter(|it| it.waited >= it.timeout) {
            return self.decide_overdue(call, best);
        }
        let chosen = match self.turn.filter(|turn| self.needs_room(turn, &best)) {
            Some(turn) => {
                self.find_room(turn, &best).or_else(|hold| self.holder_of(turn, &best).ok_or(hold))?
            }
            None => best,
        };
        let seat = chosen.seat;
        let is_next = self.call.is_some()
            || (pool.targets[seat].as_ref().is_some_and(|it| it.is_free(now))
                && !pool.lanes.has(Reason::Prefill, Some(seat))
                && !pool.lanes.has(Reason::Prefill, None));
        if is_next && !pool.is_busy(seat, now) {
            return Ok(chosen);
        }
        // One that was called and has passed over the free worker waits for its own.
        let is_movable = self.call.is_none() && chosen.advantage_tokens < chosen.tokens_to_compute;
        let lane = LaneId { reason: Reason::Prefill, seat: (!is_movable).then_some(seat) };
        Err(Obstacle::Hold(Hold { lane, tokens: chosen.tokens_to_compute as u32 }))
    }

    fn decide_overdue(mut self, call: Call, best: Selection) -> Result<Selection, Obstacle> {
        let (pool, now) = (self.pool, self.question.now);
        // A flood that is sent anyway must not take the engines from the other flows.
        let is_harmless = |seat: usize| {
            let backlog = pool.targets[seat].as_ref().and_then(|it| it.books.backlog(now));
            backlog.is_none_or(|it| it <= call.timeout / BACKLOG_SHARE)
                && !pool.lanes.has_flow_before(self.flow, seat)
        };
        if !pool.is_busy(best.seat, now) || (call.hold.lane.reason == Reason::Room && is_harmless(best.seat))
        {
            return Ok(best);
        }
        self.best_of(&best, |seat| !pool.is_busy(seat, now)).ok_or(RouteError::QueueTimeout.into())
    }

    fn needs_room(&self, turn: &Turn, best: &Selection) -> bool {
        let Pool { sessions, usage, .. } = self.pool;
        let Some(capacity) = usage.capacity_tokens.filter(|_| sessions.thrashing.is_on) else { return false };
        let small = SMALL_TOKENS.min(capacity / usage.targets.max(1) as u64 / SMALL_SHARE);
        self.question.prompt_tokens as u64 >= small
            && !self.pool.keeps_history(turn, best.seat, best.expected_tokens)
            && !self.pool.is_entitled(self.flow, turn.own_tokens())
    }

    /// A session that has no room to move stays with a worker that has its history.
    fn holder_of(&mut self, turn: &Turn, best: &Selection) -> Option<Selection> {
        let holds = |&seat: &usize| self.pool.keeps_history(turn, seat, self.chooser.expected_tokens(seat));
        let holders: Vec<_> = (0..self.pool.targets.len()).filter(holds).collect();
        holders.first()?;
        self.best_of(best, |seat| holders.contains(&seat))
    }

    fn find_room(&mut self, turn: &Turn, best: &Selection) -> Result<Selection, Obstacle> {
        let (pool, now, tokens) = (self.pool, self.question.now, turn.own_tokens());
        let is_ready = |seat| {
            pool.has_room(seat, pool.sessions.live_tokens_beside(turn, seat), tokens)
                && !pool.is_busy(seat, now)
        };
        let is_next = self.call.is_some() || !pool.lanes.has(Reason::Room, None);
        if is_next && let Some(chosen) = self.best_of(best, is_ready) {
            return Ok(chosen);
        }
        // If it may not use the worker that it was called for, it would be called for that one again and again.
        let own_lane = LaneId { reason: Reason::Room, seat: Some(best.seat) };
        let is_bound =
            self.call.is_some_and(|call| call.seat.is_none_or(is_ready) || call.hold.lane == own_lane);
        let lane = LaneId { seat: own_lane.seat.filter(|_| is_bound), ..own_lane };
        Err(Obstacle::Hold(Hold { lane, tokens }))
    }

    /// The best among some seats, unless it is less healthy than `best`.
    fn best_of(&mut self, best: &Selection, suits: impl Fn(usize) -> bool) -> Option<Selection> {
        let demand = self.question.demand;
        let admits = |stream: &Stream, it: &Profile| suits(stream.seat()) && demand.admits(stream, it);
        let question =
            Question { demand: Demand { admits: Some(&admits), explain: false, ..demand }, ..*self.question };
        let chosen = self.chooser.choose(self.pool, self.predictions, &question).ok();
        let chosen = chosen.filter(|it| it.rating.0 == best.rating.0)?;
        let mut candidates = best.candidates.clone();
        candidates.sort_by_key(|it| it.seat != chosen.seat);
        Some(Selection { available_tokens: best.available_tokens, candidates, ..chosen })
    }
}

impl Pool {
    fn is_busy(&self, seat: usize, now: Instant) -> bool {
        self.targets[seat].as_ref().is_none_or(|it| it.books.is_busy(now))
    }

    /// A history that is whole now is lost in the engine's queue, if the sessions before it fill the cache.
    fn keeps_history(&self, turn: &Turn, seat: usize, hit: usize) -> bool {
        let capacity = self.targets[seat].as_ref().and_then(|it| it.capacity_tokens);
        turn.missing_share(hit) <= MOST_MISSING
            && capacity.is_none_or(|it| self.sessions.running_tokens(seat) <= it)
    }

    /// Whether others use room to which this flow has a better claim.
    pub(crate) fn is_entitled(&self, flow: &FlowKey, tokens: u32) -> bool {
        let room = self.usage.capacity_tokens.map(|capacity| (capacity as f32 * FILL) as u64);
        room.is_some_and(|room| self.sessions.is_entitled(flow, tokens, room))
    }

    /// Whether a worker can take a session of `tokens` beside those that are live on it.
    pub(crate) fn has_room(&self, seat: usize, live_tokens: u64, tokens: u32) -> bool {
        let Some(Some(target)) = self.targets.get(seat) else { return false };
        let thrashing = &self.sessions.thrashing;
        let needed = live_tokens as f32 * thrashing.undercount + tokens as f32;
        !thrashing.is_on
            || live_tokens == 0
            || target.capacity_tokens.is_none_or(|it| needed <= it as f32 * FILL)
    }
}
