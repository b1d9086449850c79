//! Choosing among a pool's targets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvatlas_fleet::{Score, Scores, Stream};
use serde::Serialize;
use thiserror::Error;

use crate::affinity::Lookup;
use crate::marks::Marks;
use crate::pairing::holds_nearly_all;
use crate::policy::{Prospect, worth};
use crate::prediction::Predictions;
use crate::target::{Pool, Target};
use crate::{
    Fingerprint, FlowKey, Forecast, Health, Knowledge, LeaseId, Load, Policy, Profile, Reason, Role, Wait,
};

pub type Filter<'a> = &'a dyn Fn(&Stream, &Profile) -> bool;

/// What a request is booked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Serve,
    /// It has several prompts or choices. A hand-off describes one, so it is paired only where decode needs that.
    ServeBatch,
    /// It has been counted before, or has no prompt. It gets one worker, and stays out of the totals.
    Uncounted,
    /// Prefilling a later turn ahead of time. It gets one worker, and only an idle one.
    Warm,
}

/// What a request wants besides its prompt.
#[derive(Clone, Copy, Default)]
pub struct Demand<'a> {
    pub purpose: Purpose,
    /// An estimate of the tokens that follow those that were scored.
    pub unscored_tokens: usize,
    /// Of a request that came as text.
    pub content: Option<&'a Fingerprint>,
    /// The ids that were scored may not be the engine's.
    pub doubts_ids: bool,
    /// The model as the request names it.
    pub name: Option<&'a str>,
    /// Which streams are candidates. By default all are.
    pub admits: Option<Filter<'a>>,
    pub explain: bool,
    /// By default it has the priority 0 and no tenant.
    pub flow: Option<&'a FlowKey>,
    /// By default it is booked at once.
    pub wait: Option<Wait>,
    /// Nobody will see its first token, as when the answer is not streamed.
    pub hides_first_token: bool,
}

impl Demand<'_> {
    /// Of the whole prompt.
    pub(crate) fn prompt_tokens(&self, scores: &Scores) -> usize {
        scores.prompt.tokens.len() + self.unscored_tokens
    }

    pub(crate) fn admits(&self, stream: &Stream, profile: &Profile) -> bool {
        self.admits.is_none_or(|admits| admits(stream, profile))
    }
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub stream: Arc<Stream>,
    pub profile: Arc<Profile>,
    /// The part that it plays in this request's pool.
    pub role: Role,
    pub lease: LeaseId,
    pub booked: Instant,
    /// In the queue, before that.
    pub waited: Duration,
    /// Its outcome decides whether an ejected target comes back.
    pub is_trial: bool,
    /// Its score, which counts confirmed blocks only.
    pub cached_tokens: usize,
    /// The best score of any candidate.
    pub available_tokens: usize,
    pub knowledge: Knowledge,
    /// `None` if not all of the prompt was scored, or another worker computes it.
    pub forecast: Option<Forecast>,
    /// If an explanation was asked for: the chosen one, and then the others by their health and cost.
    pub candidates: Vec<Candidate>,
    /// If an explanation was asked for by a request that may not wait: what it would have waited for.
    pub would_wait_for: Option<Reason>,
}

/// How one target stood.
#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    pub worker: String,
    pub rank: u32,
    #[serde(skip)]
    pub(crate) seat: usize,
    #[serde(skip)]
    pub profile: Arc<Profile>,
    pub health: Health,
    pub cached_tokens: usize,
    /// The prefix that an earlier request is bringing there or that is likely there, if that is longer.
    pub predicted_tokens: usize,
    /// The prefix that it has been sent before, where ids or events are missing.
    pub affinity_tokens: usize,
    #[serde(flatten)]
    pub load: Load,
    /// What the requests that wait for it at the router have to compute.
    pub(crate) held_tokens: u64,
    /// Of the sessions that are live on it.
    pub(crate) live_tokens: u64,
    /// `None` until its cache has been full.
    pub(crate) capacity_tokens: Option<u64>,
    pub(crate) eviction_pressure: f32,
    pub cost: f32,
}

#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum RouteError {
    #[error("none of the model's workers is a candidate")]
    NoCandidate,
    #[error("every candidate is unhealthy")]
    NoneHealthy,
    #[error("no {0} worker is healthy")]
    NoneInRole(&'static str),
    #[error("no prefill and decode workers are compatible: {0}")]
    Incompatible(String),
    #[error("the worker is prefilling other requests")]
    Busy,
    #[error("too many requests are waiting")]
    QueueFull,
    #[error("no worker could take the request in the time that it may wait")]
    QueueTimeout,
}

/// What a target is chosen for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Compute,
    /// The same, for a request that is not to enter the totals.
    Uncounted,
    Decode,
    /// Only if the chosen one holds nearly all of the prompt.
    DecodeAlone,
    /// As for computing, but only if the chosen one has nothing to prefill.
    Warm,
}

impl Stage {
    pub(crate) fn computes(self) -> bool {
        matches!(self, Self::Compute | Self::Uncounted | Self::Warm)
    }
}

/// A large pool is searched at random until so many healthy workers without a prefill have been seen.
/// The best of those is nearly as good as the best of all.
const SAMPLE: usize = 64;
const MOST_UNSAMPLED: usize = 2 * SAMPLE;
/// If those do not fill the sample, the search goes on through every seat.
const MAX_DRAWS: usize = 4 * SAMPLE;
/// A decode worker that spares a prefill may have so many more requests than another.
const HOLDER_ADVANTAGE: f32 = 2.0;

#[derive(Clone, Copy, Debug, Default)]
struct Reuse {
    cached: u32,
    predicted: u32,
    remembered: u32,
    worth: f32,
}

/// What is the same for each candidate.
#[derive(Clone, Copy)]
pub(crate) struct Question<'a> {
    pub(crate) policy: Policy,
    pub(crate) stage: Stage,
    pub(crate) scores: &'a [Score<'a>],
    pub(crate) likely: &'a [Score<'a>],
    pub(crate) marks: Option<&'a Marks>,
    pub(crate) lookup: Option<Lookup<'a>>,
    pub(crate) prompt_tokens: usize,
    pub(crate) demand: Demand<'a>,
    /// The seat for which it has been called from the queue, so that those who still wait there are not before it.
    pub(crate) called_for: Option<usize>,
    pub(crate) now: Instant,
}

#[derive(Clone)]
pub(crate) struct Selection {
    pub(crate) seat: usize,
    /// Its health and its cost.
    pub(crate) rating: (Health, f32),
    pub(crate) tokens_to_compute: f32,
    pub(crate) cached_tokens: usize,
    pub(crate) available_tokens: usize,
    /// Its hit, or the longer one that is predicted there.
    pub(crate) expected_tokens: usize,
    /// What that saves beyond the prefix that several workers hold.
    pub(crate) advantage_tokens: f32,
    pub(crate) candidates: Vec<Candidate>,
}

#[derive(Debug, Default)]
pub(crate) struct Chooser {
    pub(crate) rng: Rng,
    /// By seat.
    reuse: Vec<Reuse>,
    /// The seats that have the most of the prompt, which a sample must not miss.
    holders: Vec<usize>,
}

impl Chooser {
    pub(crate) fn new(rng: Rng) -> Self {
        Self { rng, ..Self::default() }
    }

    pub(crate) fn choose(
        &mut self,
        pool: &Pool,
        predictions: &Predictions,
        question: &Question,
    ) -> Result<Selection, RouteError> {
        self.gather_reuse(pool, predictions, question);
        let remembered_twice = question.lookup.map_or(0, |lookup| self.gather_affinity(pool, lookup));
        let Question { policy, prompt_tokens, demand, now, .. } = *question;
        let priority = demand.flow.map_or(0, |flow| flow.priority);
        let seats = pool.targets.len();
        let turn = pool.next_seat % pool.targets.len().max(1);
        let mut best = None::<((Health, f32), usize, f32)>;
        let mut available = 0;
        let mut candidates = Vec::new();
        // Scores come best first, so two workers hold the second.
        let second = |rows: &[Score]| rows.get(1).map_or(0.0, |row| worth(row.hit));
        let common = second(question.scores).max(second(question.likely)).max(remembered_twice as f32);
        let is_sampled = seats > MOST_UNSAMPLED && !demand.explain;
        let holders = if is_sampled { &self.holders[..] } else { &[] };
        // Neighbouring seats are alike, since workers that join together get them.
        let mut draws = (is_sampled && policy != Policy::RoundRobin).then(|| self.rng.fork());
        let drawn = std::iter::from_fn(|| Some(draws.as_mut()?.usize(..seats))).take(MAX_DRAWS);
        let start = if is_sampled { turn } else { 0 };
        let mut idle = 0;
        for (visited, seat) in
            holders.iter().copied().chain(drawn).chain(start..seats).chain(0..start).enumerate()
        {
            let is_admitted = |it: &&Target| demand.admits(&it.stream, &it.profile);
            let Some(target) = pool.targets.get(seat).and_then(Option::as_ref).filter(is_admitted) else {
                continue;
            };
            if is_sampled
                && visited >= holders.len()
                && !target.books.has_prefill()
                && target.health() == Health::Healthy
            {
                idle += 1;
                if idle > SAMPLE {
                    break;
                }
            }
            let reuse = &self.reuse[seat];
            if reuse.cached > available && target.health() != Health::Unhealthy {
                available = reuse.cached;
            }
            let mut prospect = Prospect {
                tokens: (prompt_tokens as f32 - reuse.worth).max(0.0),
                common_tokens: (common - reuse.worth).max(0.0),
                load: target.books.least_load(),
                live_tokens: pool.sessions.live_tokens(seat) as f32,
                pressure: target.pressure,
                turns_away: if seat < turn { seat + seats - turn } else { seat - turn },
                luck: self.rng.f32(),
            };
            let is_holder = question.stage == Stage::DecodeAlone
                && holds_nearly_all(reuse.cached as usize, prompt_tokens);
            let cost = |prospect| policy.cost(prospect) - if is_holder { HOLDER_ADVANTAGE } else { 0.0 };
            // Most lose whatever their health and queue, which lie elsewhere in memory.
            if !demand.explain && best.is_some_and(|(rating, ..)| rating <= (Health::Healthy, cost(prospect)))
            {
                continue;
            }
            let load = target.books.load(now);
            let held_tokens =
                if question.called_for == Some(seat) { 0 } else { pool.lanes.tokens_for(seat, priority) };
            prospect.load = Load { queued_tokens: load.queued_tokens + held_tokens, ..load };
            let health = target.health();
            let cost = cost(prospect);
            if best.is_none_or(|(rating, ..)| (health, cost) < rating) {
                best = Some(((health, cost), seat, prospect.tokens));
            }
            if demand.explain {
                candidates.push(Candidate {
                    worker: target.stream.worker().to_owned(),
                    rank: target.stream.rank(),
                    seat,
                    profile: target.profile.clone(),
                    health,
                    cached_tokens: reuse.cached as usize,
                    predicted_tokens: reuse.predicted as usize,
                    affinity_tokens: reuse.remembered as usize,
                    load,
                    held_tokens,
                    live_tokens: pool.sessions.live_tokens(seat),
                    capacity_tokens: target.capacity_tokens,
                    eviction_pressure: target.pressure,
                    cost,
                });
            }
        }
        candidates.sort_by(|a, b| a.health.cmp(&b.health).then(a.cost.total_cmp(&b.cost)));
        match best {
            None => Err(RouteError::NoCandidate),
            Some(((Health::Unhealthy, _), ..)) => Err(RouteError::NoneHealthy),
            Some((rating, seat, tokens_to_compute)) => Ok(Selection {
                seat,
                rating,
                tokens_to_compute,
                cached_tokens: self.reuse[seat].cached as usize,
                available_tokens: available as usize,
                expected_tokens: self.expected_tokens(seat),
                advantage_tokens: self.reuse[seat].worth - common,
                candidates,
            }),
        }
    }

    /// For the request that was last chosen for.
    pub(crate) fn expected_tokens(&self, seat: usize) -> usize {
        let Reuse { cached, predicted, remembered, .. } = self.reuse[seat];
        cached.max(predicted).max(remembered) as usize
    }

    /// Returns the longest prefix that two targets are remembered to have.
    fn gather_affinity(&mut self, pool: &Pool, lookup: Lookup) -> u32 {
        let [mut longest, mut second] = [0; 2];
        pool.look_up(lookup, |seat, length| {
            let reuse = &mut self.reuse[seat];
            if reuse.remembered == 0 {
                (reuse.remembered, reuse.worth) = (length, reuse.worth.max(length as f32));
                self.holders.push(seat);
                [longest, second] = [longest.max(length), second.max(longest.min(length))];
            }
        });
        second
    }

    fn gather_reuse(&mut self, pool: &Pool, predictions: &Predictions, question: &Question) {
        self.reuse.clear();
        self.reuse.resize(pool.targets.len(), Reuse::default());
        // In a large fleet nearly all have the same hit.
        for alike in question.scores.chunk_by(|a, b| a.hit == b.hit) {
            let hit = alike[0].hit;
            let same = Reuse { cached: hit.total() as u32, worth: worth(hit), ..Reuse::default() };
            alike
                .iter()
                .for_each(|row| self.reuse.get_mut(row.seat as usize).into_iter().for_each(|it| *it = same));
        }
        for Score { seat, hit, .. } in question.likely {
            if let Some(reuse) = self.reuse.get_mut(*seat as usize).filter(|it| worth(*hit) > it.worth) {
                (reuse.predicted, reuse.worth) = (hit.total() as u32, worth(*hit));
            }
        }
        self.holders.clear();
        if pool.targets.len() > MOST_UNSAMPLED {
            self.holders.extend(question.called_for);
            for rows in [question.scores, question.likely] {
                self.holders
                    .extend(best_rows(rows, pool.targets.len(), &mut self.rng).map(|row| row.seat as usize));
            }
        }
        let Some(marks) = question.marks else { return };
        predictions.find(marks, question.now, |seat, incarnation, length| {
            if let Some(Some(target)) = pool.targets.get(seat)
                && target.incarnation == incarnation
                && length as f32 > self.reuse[seat].worth
            {
                (self.reuse[seat].predicted, self.reuse[seat].worth) = (length as u32, length as f32);
                self.holders.push(seat);
            }
        });
    }
}

/// Of rows that come best first. Chance decides among those that tie for the last places.
fn best_rows<'a, 'b>(
    rows: &'a [Score<'b>],
    seats: usize,
    rng: &mut Rng,
) -> impl Iterator<Item = &'a Score<'b>> + use<'a, 'b> {
    let merit = |row: &Score| row.hit.merit();
    let last = rows.get(SAMPLE).map(merit).unwrap_or_default();
    let (better, rest) = rows.split_at(rows.partition_point(|row| merit(row) > last));
    let tied = &rest[..rest.partition_point(|row| merit(row) == last)];
    // Any sample has enough of those that are half of the pool.
    let tied = if 2 * tied.len() < seats { tied } else { &[] };
    let (before, after) = tied.split_at(rng.usize(..=tied.len()));
    better.iter().chain(after).chain(before).take(SAMPLE)
}
