//! Checking, pairing and booking a request, in one step.

use std::time::Instant;

use kvatlas_fleet::{Scores, Stream};

use crate::decision::{Question, Stage};
use crate::lease::Lease;
use crate::names::Servers;
use crate::pairing::{self, holds_nearly_all};
use crate::prediction::Marks;
use crate::sharing::{Booking, Notice};
use crate::state::State;
use crate::{
    Decision, Demand, Ending, Forecast, LeaseId, Policy, Profile, Purpose, Role, RouteError, Router,
};

/// How far one request moves a pool's idea of the usual one.
const USUAL_TOKENS_GAIN: f32 = 1.0 / 32.0;

#[derive(Debug)]
pub struct Plan {
    /// The worker that gives the answer.
    pub answers: Decision,
    pub prefill: Option<Decision>,
}

/// A request, while it holds the router's lock.
struct Submission<'a> {
    router: &'a Router,
    state: &'a mut State,
    pool: usize,
    scores: &'a Scores<'a>,
    marks: Option<Marks>,
    demand: Demand<'a>,
    now: Instant,
}

impl Router {
    /// Books one worker for the prompt that was scored, or a pair where the model's workers have roles.
    pub fn submit(&self, scores: &Scores, demand: Demand, now: Instant) -> Result<Plan, RouteError> {
        let predicts = self.settings.policy == Policy::Default;
        let marks = predicts.then(|| Marks::of(scores.model, &scores.prompt, self.secret));
        let state = &mut *self.state.lock();
        let pool = *state.models.get(scores.model).ok_or(RouteError::NoCandidate)?;
        let is_split = state.pools[pool].is_split;
        let servers = Servers::of(&state.pools[pool], scores, demand);
        let serves = |stream: &Stream, it: &Profile| {
            servers.is_some_and(|servers| servers.admits(it)) && demand.admits(stream, it)
        };
        let demand = if servers.is_some() { Demand { admits: Some(&serves), ..demand } } else { demand };
        let mut submission = Submission { router: self, state, pool, scores, marks, demand, now };
        let stage = match demand.purpose {
            Purpose::Serve | Purpose::ServeBatch if is_split => return submission.pair(),
            Purpose::Serve | Purpose::ServeBatch => Stage::Compute,
            Purpose::Uncounted => Stage::Uncounted,
            Purpose::Warm => Stage::Warm,
        };
        submission.book(stage, demand).map(alone)
    }
}

fn alone(answers: Decision) -> Plan {
    Plan { answers, prefill: None }
}

impl Submission<'_> {
    fn prompt_tokens(&self) -> usize {
        self.scores.prompt.tokens.len() + self.demand.unscored_tokens
    }

    fn pair(&mut self) -> Result<Plan, RouteError> {
        let router = self.router;
        let kinds = pairing::kinds_of_workers(&self.state.pools[self.pool], self.demand)?;
        let mut targets = self.state.pools[self.pool].targets.iter().flatten();
        if kinds.iter().all(|it| it.role != Role::Prefill) && targets.any(|it| it.profile.serves_alone) {
            // With nothing to pair, its factors need not be known.
            let demand = self.demand;
            let admits = |stream: &Stream, it: &Profile| {
                (it.role == Role::Both || it.serves_alone) && demand.admits(stream, it)
            };
            let answers = self.book(Stage::Compute, Demand { admits: Some(&admits), ..demand })?;
            return Ok(alone(Decision { role: Role::Both, ..answers }));
        }
        let decodes_alone = |it: &Profile| it.role == Role::Decode && !it.needs_prefill;
        let best = self.scores.rows.first().map_or(0, |row| row.hit.total());
        if holds_nearly_all(best, self.prompt_tokens())
            && let Ok(holder) = self.book_among(Stage::DecodeAlone, decodes_alone)
        {
            return Ok(alone(holder));
        }
        if self.demand.purpose == Purpose::ServeBatch
            && let Ok(answers) =
                self.book_among(Stage::Compute, |it| it.role == Role::Both || decodes_alone(it))
        {
            return Ok(alone(answers));
        }
        let can_begin = |it: &Profile| {
            it.role == Role::Both
                || (it.role == Role::Prefill && kinds.iter().any(|other| router.may_pair(it, other)))
        };
        let first = self.book_among(Stage::Compute, can_begin).map_err(|_| pairing::why_no_pair(&kinds))?;
        if first.role == Role::Both {
            return Ok(alone(first));
        }
        match self.book_among(Stage::Decode, |it| router.may_pair(&first.profile, it)) {
            Ok(answers) => Ok(Plan { answers, prefill: Some(first) }),
            Err(error) => {
                self.state.release(first.lease, Ending::Failed, self.now);
                self.state.pass_on(first.lease, Notice::Released(first.lease, Ending::Failed));
                Err(error)
            }
        }
    }

    fn book_among(&mut self, stage: Stage, suits: impl Fn(&Profile) -> bool) -> Result<Decision, RouteError> {
        let demand = self.demand;
        let admits = |stream: &Stream, profile: &Profile| {
            profile.is_ready() && suits(profile) && demand.admits(stream, profile)
        };
        self.book(stage, Demand { admits: Some(&admits), ..demand })
    }

    fn book(&mut self, stage: Stage, demand: Demand) -> Result<Decision, RouteError> {
        let prompt_tokens = self.prompt_tokens();
        let scores = self.scores;
        let now = self.now;
        let computes = matches!(stage, Stage::Compute | Stage::Uncounted | Stage::Warm);
        let marks = self.marks.as_ref().filter(|_| computes);
        let question = Question {
            policy: if computes { self.router.settings.policy } else { Policy::LeastLoad },
            stage,
            scores: &scores.rows,
            likely: &scores.likely,
            marks,
            prompt_tokens,
            demand,
            now,
        };
        let state = &mut *self.state;
        let pool = &mut state.pools[self.pool];
        let chosen = state.chooser.choose(pool, &state.predictions, &question)?;
        if matches!(stage, Stage::Compute | Stage::Uncounted) {
            pool.turn = chosen.seat + 1;
        }
        if stage == Stage::Compute {
            pool.usual_tokens += USUAL_TOKENS_GAIN * (chosen.tokens_to_compute - pool.usual_tokens);
        }
        let target = pool.target(chosen.seat).ok_or(RouteError::NoCandidate)?;
        let tokens_to_compute = match stage {
            Stage::DecodeAlone if !holds_nearly_all(chosen.cached_tokens, prompt_tokens) => {
                return Err(RouteError::NoCandidate);
            }
            Stage::Warm if target.books.is_prefilling() => return Err(RouteError::Busy),
            Stage::Decode => 0,
            _ => chosen.tokens_to_compute as u32,
        };
        let number = state.next_number;
        let seat = chosen.seat;
        let incarnation = target.incarnation;
        let prediction = marks
            .and_then(|marks| state.predictions.add(marks, chosen.cached_tokens, (seat, incarnation), now));
        let forecast = (demand.unscored_tokens == 0 && stage != Stage::Decode).then_some(Forecast {
            prompt: prompt_tokens as u32,
            available: chosen.available_tokens as u32,
            chosen: chosen.cached_tokens as u32,
        });
        if let Some(sharing) = &mut state.sharing {
            sharing.announce(Notice::Booked(Box::new(Booking {
                number,
                model: scores.model.to_owned(),
                worker: target.stream.worker().to_owned(),
                rank: target.stream.rank(),
                tokens_to_compute,
                forecast,
                marks: marks.map(|marks| marks.beyond(chosen.cached_tokens).into()).unwrap_or_default(),
            })));
        }
        let decision = Decision {
            stream: target.stream.clone(),
            profile: target.profile.clone(),
            role: target.profile.role,
            lease: LeaseId { router: self.router.name, number },
            booked: now,
            is_trial: target.record.begin_trial(now),
            cached_tokens: chosen.cached_tokens,
            available_tokens: chosen.available_tokens,
            forecast,
            candidates: chosen.candidates,
        };
        let lease = Lease {
            id: decision.lease,
            pool: self.pool,
            seat,
            incarnation,
            prediction,
            forecast,
            booked: now,
        };
        state.begin(lease, tokens_to_compute);
        state.totals.decisions += 1;
        if matches!(stage, Stage::Compute | Stage::DecodeAlone) {
            state.totals.prompt_tokens += prompt_tokens as u64;
            state.totals.available_tokens += decision.available_tokens as u64;
            state.totals.chosen_tokens += decision.cached_tokens as u64;
        }
        Ok(decision)
    }
}
