//! Sessions, recognised by their prefixes, and the room that the live ones take in each cache.
//!
//! A session goes by the last mark of its latest prompt, which its next prompt has too. It is live
//! while it has a request under way, and then for as long as sessions are worth waiting for.

mod pauses;
mod returns;
mod shared_prefixes;
mod shares;
mod thrashing;

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use self::pauses::{LONGEST_PAUSE, Pauses};
pub use self::returns::Returned;
use self::returns::Returns;
use self::shared_prefixes::SharedPrefixes;
use self::shares::Shares;
use self::thrashing::Thrashing;
use crate::FlowKey;
use crate::marks::Marks;
use crate::usage::PoolUsage;

/// Past half of this, idle sessions are forgotten sooner.
const MAX_SESSIONS: usize = 1 << 15;
/// A session with fewer tokens of its own takes no room worth counting.
const LEAST_TOKENS: u32 = 128;
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// The time in which the mean of the waiting requests fades to a third.
const WAITING_MEMORY_SECONDS: f32 = 120.0;
/// With more routers than this, the time between two turns that one sees is no pause.
const ONE_ROUTER: f32 = 1.5;

#[derive(Debug)]
struct Session {
    seat: usize,
    /// Of its latest prompt, without those that other sessions begin with too.
    own_tokens: u32,
    shared_tokens: u32,
    flow: FlowKey,
    requests: u32,
    /// When its last request ended, or the next arrived.
    seen: Instant,
    /// When its last request was sent, which is its place in an LRU cache's order.
    sent: Instant,
    /// It is in its seat's sum.
    is_live: bool,
    /// Its next request has come, and has not been sent yet.
    has_returned: bool,
    /// That request waits for room.
    is_held: bool,
}

/// How a request stands to the sessions before it. Replicas read each other's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Turn {
    /// The session that it continues.
    before: Option<u64>,
    /// What that goes by from now on.
    pub(crate) key: u64,
    /// The prefix that is known to have been computed before.
    history_tokens: u32,
    shared_tokens: u32,
    prompt_tokens: u32,
    /// The best hit that any worker had when it arrived.
    hit_tokens: u32,
    /// For how long it has waited since.
    pub(crate) waited: Duration,
}

impl Turn {
    pub(crate) fn own_tokens(&self) -> u32 {
        self.prompt_tokens.saturating_sub(self.shared_tokens)
    }

    /// The share of its own history that a hit leaves out. A session that is new has only its prompt.
    pub(crate) fn missing_share(&self, hit: usize) -> f32 {
        let history = if self.before.is_some() { self.history_tokens } else { self.prompt_tokens };
        history.saturating_sub(hit as u32) as f32 / history.saturating_sub(self.shared_tokens).max(1) as f32
    }
}

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    all: HashMap<u64, Session>,
    shared_prefixes: SharedPrefixes,
    pauses: Pauses,
    shares: Shares,
    pub(crate) returns: Returns,
    pub(crate) thrashing: Thrashing,
    /// By seat.
    live_tokens: Vec<u64>,
    /// By seat, the part of those that has a request under way.
    running_tokens: Vec<u64>,
    pub(crate) live_sessions: u64,
    /// Of a live session.
    usual_tokens: u64,
    /// For how long an idle session is live.
    pub(crate) horizon: Duration,
    /// A fading mean of [`PoolUsage::waiting`].
    waiting: f32,
    sees_all_turns: bool,
    reviewed: Option<Instant>,
}

impl Sessions {
    /// `None` for a prompt that is too short to tell.
    pub(crate) fn recognise(&self, marks: &Marks, prompt_tokens: usize, hit_tokens: usize) -> Option<Turn> {
        let &(_, key) = marks.all().last()?;
        let found =
            marks.all().iter().rev().find_map(|&(length, hash)| Some((length, hash, self.all.get(&hash)?)));
        let (before, history_tokens, shared_tokens) = match found {
            Some((length, hash, session)) => (Some(hash), length, session.shared_tokens),
            None => {
                let shared = self.shared_prefixes.shared_tokens(marks);
                (None, shared, shared)
            }
        };
        Some(Turn {
            before,
            key,
            history_tokens,
            shared_tokens,
            prompt_tokens: prompt_tokens as u32,
            hit_tokens: hit_tokens as u32,
            waited: Duration::ZERO,
        })
    }

    /// Call it once for each request.
    pub(crate) fn note_arrival(&mut self, turn: &Turn, now: Instant) {
        let session = turn.before.and_then(|key| self.all.get_mut(&key));
        let known = session.as_ref().map_or(turn.shared_tokens, |it| it.own_tokens + it.shared_tokens);
        self.thrashing.new_tokens += turn.prompt_tokens.saturating_sub(known.max(turn.hit_tokens)) as f32;
        let Some(session) = session.filter(|it| it.requests == 0 && !it.is_held) else { return };
        let idle = now
            .saturating_duration_since(std::mem::replace(&mut session.seen, now))
            .saturating_sub(turn.waited);
        session.has_returned = true;
        self.pauses.note_return(idle, session.own_tokens);
        self.thrashing.returned_tokens += session.own_tokens as f32;
        if idle <= self.horizon || !self.sees_all_turns {
            self.thrashing.lost_tokens += turn.history_tokens.saturating_sub(turn.hit_tokens) as f32;
        }
    }

    /// Call it as the request is sent, since its history may go while it waits.
    fn note_return(&mut self, turn: &Turn, now: Instant) {
        let Some(session) = turn.before.and_then(|key| self.all.get(&key)).filter(|it| it.requests == 0)
        else {
            return;
        };
        let history = turn.history_tokens.saturating_sub(turn.shared_tokens);
        let lost = turn.history_tokens.saturating_sub(turn.hit_tokens).min(history);
        self.returns.note(history, lost, now);
        if lost > history / 2 {
            let used_since = self.all.values().filter(|it| it.sent >= session.sent || it.requests > 0);
            let copies = u64::from(turn.shared_tokens) * self.live_tokens.len() as u64;
            let distance = || copies + used_since.map(|it| u64::from(it.own_tokens)).sum::<u64>();
            self.returns.note_loss(self.all.len(), distance);
        }
    }

    /// Its session takes no room while the request waits for some.
    pub(crate) fn hold(&mut self, turn: &Turn) {
        if let Some(session) =
            turn.before.and_then(|key| self.all.get_mut(&key)).filter(|it| it.requests == 0)
        {
            session.is_held = true;
            uncount(&mut self.live_tokens, session);
        }
    }

    /// Returns the key for [`Sessions::end`], if the session is kept.
    pub(crate) fn begin(
        &mut self,
        turn: &Turn,
        marks: &Marks,
        seat: usize,
        flow: FlowKey,
        now: Instant,
    ) -> Option<u64> {
        self.note_return(turn, now);
        let (mut requests, mut counted) = (1, 0);
        for key in turn.before.into_iter().chain([turn.key]) {
            if let Some(mut session) = self.all.remove(&key) {
                // The end of an earlier turn may be told late, and then finds no session.
                requests += if key == turn.key { session.requests } else { 0 };
                if session.requests > 0 {
                    self.running_tokens[session.seat] -= u64::from(session.own_tokens);
                }
                counted += uncount(&mut self.live_tokens, &mut session);
            }
        }
        if turn.before.is_none() {
            self.shared_prefixes.add(marks);
        }
        let own_tokens = turn.own_tokens();
        if requests == 1 && (own_tokens < LEAST_TOKENS || self.all.len() >= MAX_SESSIONS) {
            return None;
        }
        self.live_tokens.resize(self.live_tokens.len().max(seat + 1), 0);
        self.live_tokens[seat] += u64::from(own_tokens);
        self.running_tokens.resize(self.live_tokens.len(), 0);
        self.running_tokens[seat] += u64::from(own_tokens);
        if self.thrashing.is_on {
            self.shares.add(&flow, u64::from(own_tokens).saturating_sub(counted));
        }
        let shared_tokens = turn.shared_tokens;
        let session = Session {
            seat,
            own_tokens,
            shared_tokens,
            flow,
            requests,
            seen: now,
            sent: now,
            is_live: true,
            has_returned: false,
            is_held: false,
        };
        self.all.insert(turn.key, session);
        Some(turn.key)
    }

    pub(crate) fn end(&mut self, key: u64, now: Instant) {
        if let Some(session) = self.all.get_mut(&key) {
            if session.requests == 1 {
                self.running_tokens[session.seat] -= u64::from(session.own_tokens);
            }
            session.requests = session.requests.saturating_sub(1);
            session.seen = session.seen.max(now);
        }
    }

    /// For a worker whose cache is gone.
    pub(crate) fn forget_seat(&mut self, seat: usize) {
        if let Some(tokens) = self.live_tokens.get_mut(seat) {
            (*tokens, self.running_tokens[seat]) = (0, 0);
            self.all.retain(|_, session| session.seat != seat);
        }
    }

    pub(crate) fn live_tokens(&self, seat: usize) -> u64 {
        self.live_tokens.get(seat).copied().unwrap_or(0)
    }

    pub(crate) fn running_tokens(&self, seat: usize) -> u64 {
        self.running_tokens.get(seat).copied().unwrap_or(0)
    }

    /// The live tokens without a turn's own session.
    pub(crate) fn live_tokens_beside(&self, turn: &Turn, seat: usize) -> u64 {
        let own = turn.before.and_then(|key| self.all.get(&key)).filter(|it| it.is_live && it.seat == seat);
        self.live_tokens(seat) - own.map_or(0, |it| it.own_tokens.into())
    }

    pub(crate) fn all_live_tokens(&self) -> u64 {
        self.live_tokens.iter().sum()
    }

    pub(crate) fn is_entitled(&self, flow: &FlowKey, tokens: u32, capacity: u64) -> bool {
        self.shares.is_entitled(flow, self.usual_tokens.max(tokens.into()), capacity)
    }

    pub(crate) fn upkeep(&mut self, usage: &PoolUsage, is_holding: bool, now: Instant) {
        let elapsed = now.saturating_duration_since(*self.reviewed.get_or_insert(now));
        if elapsed < REVIEW_INTERVAL {
            return;
        }
        self.reviewed = Some(now);
        let seconds = elapsed.as_secs_f32();
        self.pauses.fade(seconds);
        self.waiting += (1.0 - (-seconds / WAITING_MEMORY_SECONDS).exp()) * (usage.waiting - self.waiting);
        // Keeping a usual session makes one user wait for room. Computing it again delays its user and those who wait.
        let prefill_seconds = self.usual_tokens as f32 / usage.tokens_per_second;
        let break_even = prefill_seconds * (1.0 + self.waiting) * usage.routers;
        self.horizon = self.pauses.horizon(if break_even.is_finite() { break_even } else { 0.0 });
        self.sees_all_turns = usage.routers < ONE_ROUTER;
        self.thrashing.review(usage, is_holding, seconds);
        self.recount(seconds, now);
    }

    fn recount(&mut self, seconds: f32, now: Instant) {
        let free_share = 1.0 - self.all.len() as f32 / MAX_SESSIONS as f32;
        let retention = LONGEST_PAUSE.mul_f32((2.0 * free_share).clamp(0.0, 1.0).powi(4));
        self.live_tokens.fill(0);
        self.live_sessions = 0;
        self.thrashing.needed_tokens = 0;
        self.shares = Shares::default();
        self.all.retain(|_, session| {
            let idle = (session.requests == 0).then(|| now.saturating_duration_since(session.seen));
            if let Some(idle) = idle.filter(|_| !session.is_held) {
                self.pauses.note_idle(idle, session.own_tokens, seconds.min(idle.as_secs_f32()));
            }
            let is_kept = idle.is_none_or(|idle| idle < retention);
            session.is_live = is_kept && !session.is_held && idle.is_none_or(|idle| idle <= self.horizon);
            if session.is_live {
                self.live_tokens[session.seat] += u64::from(session.own_tokens);
                self.live_sessions += 1;
                if session.requests > 0 || session.has_returned {
                    self.thrashing.needed_tokens += u64::from(session.own_tokens);
                }
                if self.thrashing.is_on {
                    self.shares.add(&session.flow, session.own_tokens.into());
                }
            }
            is_kept
        });
        self.usual_tokens =
            self.all_live_tokens().checked_div(self.live_sessions).unwrap_or(self.usual_tokens);
    }
}

/// Returns what it had counted for.
fn uncount(live_tokens: &mut [u64], session: &mut Session) -> u64 {
    let tokens = if std::mem::take(&mut session.is_live) { session.own_tokens.into() } else { 0 };
    live_tokens[session.seat] -= tokens;
    tokens
}
