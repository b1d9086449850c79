//! Checking, pairing and booking a request, in one step.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvatlas_fleet::{Score, Scores, Stream};

use crate::admission::{Admission, Obstacle};
use crate::affinity::Lookup;
use crate::decision::{Question, Selection, Stage};
use crate::lease::Lease;
use crate::marks::{Marks, RequestMarks};
use crate::names::Servers;
use crate::pairing::{self, holds_nearly_all};
use crate::policy::REQUEST_TOKENS;
use crate::queue::{Call, Hold};
use crate::sessions::Turn;
use crate::sharing::{Booking, Notice};
use crate::state::State;
use crate::{
    Decision, Demand, Ending, FlowKey, Forecast, Knowledge, LeaseId, Policy, Profile, Purpose, Reason, Role,
    RouteError, Router, WaiterId,
};

/// How far one request moves a pool's idea of the usual one.
const USUAL_TOKENS_GAIN: f32 = 1.0 / 32.0;

#[derive(Debug)]
pub struct Plan {
    /// The worker that gives the answer.
    pub answers: Decision,
    pub prefill: Option<Decision>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is only returned, and most are booked")]
pub enum Submitted {
    Booked(Plan),
    /// Submit it again once a poll has called it.
    Queued(WaiterId, Reason),
}

/// A request, while it holds the router's lock.
struct Submission<'a> {
    router: &'a Router,
    state: &'a mut State,
    pool: usize,
    scores: &'a Scores<'a>,
    /// Sessions are followed under every policy, since their losses show that the caches are too small.
    session_marks: &'a Marks,
    /// The same for predictions, which only the default policy makes.
    marks: Option<&'a Marks>,
    /// For affinity.
    lookup: Option<Lookup<'a>>,
    turn: Option<Turn>,
    call: Option<Call>,
    flow: &'a FlowKey,
    demand: Demand<'a>,
    now: Instant,
}

impl Router {
    /// Books one worker for the prompt that was scored, or a pair where the model's workers have roles.
    /// Only a request that may wait is ever queued.
    pub fn submit(&self, scores: &Scores, demand: Demand, now: Instant) -> Result<Submitted, RouteError> {
        let marks = self.marks_of(scores, demand);
        let state = &mut *self.state.lock();
        let submitted = self.submit_locked(state, scores, &marks, demand, now);
        if let Some(wait) = demand.wait {
            if let Some(id) = wait.waiter.filter(|_| !matches!(submitted, Ok(Submitted::Queued(..)))) {
                state.queue.remove(id, &mut state.pools);
            }
            self.has_waiters.store(!state.queue.is_empty(), Ordering::Release);
        }
        submitted
    }

    fn submit_locked(
        &self,
        state: &mut State,
        scores: &Scores,
        marks: &RequestMarks,
        demand: Demand,
        now: Instant,
    ) -> Result<Submitted, RouteError> {
        let waiter = demand.wait.and_then(|wait| wait.waiter);
        let call = waiter.map(|id| state.queue.resume(id, &mut state.pools, now)).transpose()?.flatten();
        let pool = *state.models.get(scores.model).ok_or(RouteError::NoCandidate)?;
        let is_split = state.pools[pool].is_split;
        let servers = Servers::of(&state.pools[pool], scores, demand);
        let serves = |stream: &Stream, it: &Profile| {
            servers.is_some_and(|servers| servers.admits(it)) && demand.admits(stream, it)
        };
        let demand = if servers.is_some() { Demand { admits: Some(&serves), ..demand } } else { demand };
        let flow = demand.flow.cloned().unwrap_or_default();
        let is_default = self.settings.policy == Policy::Default;
        let lookup = is_default.then(|| marks.for_affinity(scores, demand));
        let session_marks = marks.for_sessions(demand);
        let mut submission = Submission {
            router: self,
            state,
            pool,
            scores,
            session_marks,
            marks: is_default.then_some(session_marks),
            lookup,
            turn: None,
            call,
            flow: &flow,
            demand,
            now,
        };
        let booked = match demand.purpose {
            Purpose::Serve | Purpose::ServeBatch => {
                submission.recognise_session();
                if is_split { submission.pair() } else { submission.book(Stage::Compute, demand).map(alone) }
            }
            Purpose::Uncounted => submission.book(Stage::Uncounted, demand).map(alone),
            Purpose::Warm => submission.book(Stage::Warm, demand).map(alone),
        };
        match booked {
            Ok(plan) => Ok(Submitted::Booked(plan)),
            Err(Obstacle::Error(error)) => Err(error),
            Err(Obstacle::Hold(hold)) => submission.hold(hold),
        }
    }
}

fn alone(answers: Decision) -> Plan {
    Plan { answers, prefill: None }
}

impl<'a> Submission<'a> {
    /// `None` if the scores tell all.
    fn needed_lookup(&self) -> Option<Lookup<'a>> {
        self.lookup.filter(|it| it.is_for_all || self.state.pools[self.pool].may_lack_events)
    }

    fn knowledge(&self, has_events: bool) -> Knowledge {
        match self.lookup {
            Some(Lookup { is_for_all: true, .. }) => Knowledge::Affinity,
            Some(_) if self.scores.prompt.tokens.is_empty() => Knowledge::None,
            Some(_) if has_events => Knowledge::Events,
            Some(_) => Knowledge::Affinity,
            None => Knowledge::None,
        }
    }

    fn recognise_session(&mut self) {
        let best = |rows: &[Score]| rows.first().map_or(0, |row| row.hit.total());
        let mut hit = best(&self.scores.rows).max(best(&self.scores.likely));
        if let Some(lookup) = self.needed_lookup() {
            self.state.pools[self.pool].look_up(lookup, |_, length| hit = hit.max(length as usize));
        }
        let prompt_tokens = self.prompt_tokens();
        let sessions = &mut self.state.pools[self.pool].sessions;
        self.turn = sessions.recognise(self.session_marks, prompt_tokens, hit);
        match (&mut self.turn, self.call) {
            (Some(turn), Some(call)) => turn.waited = call.waited,
            (Some(turn), None) => sessions.note_arrival(turn, self.now),
            (None, _) => {}
        }
    }

    fn hold(self, hold: Hold) -> Result<Submitted, RouteError> {
        let State { queue, pools, .. } = self.state;
        let wait = self.demand.wait.ok_or(RouteError::Busy)?;
        if let Some(turn) = self.turn.filter(|_| hold.lane.reason == Reason::Room) {
            pools[self.pool].sessions.hold(&turn);
        }
        let limits = self.router.settings.queue_limits;
        let id = queue.hold((self.pool, hold), (self.flow.clone(), wait), limits, pools, self.now)?;
        Ok(Submitted::Queued(id, hold.lane.reason))
    }

    fn prompt_tokens(&self) -> usize {
        self.demand.prompt_tokens(self.scores)
    }

    fn pair(&mut self) -> Result<Plan, Obstacle> {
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
        if self.demand.purpose == Purpose::ServeBatch {
            match self.book_among(Stage::Compute, |it| it.role == Role::Both || decodes_alone(it)) {
                Err(obstacle) if obstacle.is_lack_of_workers() => {}
                booked => return booked.map(alone),
            }
        }
        let can_begin = |it: &Profile| {
            it.role == Role::Both
                || (it.role == Role::Prefill && kinds.iter().any(|other| router.may_pair(it, other)))
        };
        let first = self.book_among(Stage::Compute, can_begin).map_err(|obstacle| {
            if obstacle.is_lack_of_workers() { pairing::why_no_pair(&kinds).into() } else { obstacle }
        })?;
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

    fn book_among(&mut self, stage: Stage, suits: impl Fn(&Profile) -> bool) -> Result<Decision, Obstacle> {
        let demand = self.demand;
        let admits = |stream: &Stream, profile: &Profile| {
            profile.is_ready() && suits(profile) && demand.admits(stream, profile)
        };
        self.book(stage, Demand { admits: Some(&admits), ..demand })
    }

    fn book(&mut self, stage: Stage, demand: Demand) -> Result<Decision, Obstacle> {
        let prompt_tokens = self.prompt_tokens();
        let scores = self.scores;
        let now = self.now;
        let computes = stage.computes();
        let marks = self.marks.filter(|_| computes);
        let question = Question {
            policy: if computes { self.router.settings.policy } else { Policy::LeastLoad },
            stage,
            scores: &scores.rows,
            likely: &scores.likely,
            marks,
            lookup: self.needed_lookup().filter(|_| computes),
            prompt_tokens,
            demand,
            called_for: self.call.and_then(|call| call.seat),
            now,
        };
        let state = &mut *self.state;
        let pool = &mut state.pools[self.pool];
        let mut chosen = state.chooser.choose(pool, &state.predictions, &question)?;
        let turn = self.turn.filter(|_| stage == Stage::Compute);
        let mut would_wait_for = None;
        let is_request = matches!(stage, Stage::Compute | Stage::Uncounted);
        if is_request && (demand.wait.is_some() || demand.explain) && !state.queue.is_draining() {
            let (chooser, predictions) = (&mut state.chooser, &state.predictions);
            let (flow, call) = (self.flow, self.call);
            let admission = Admission {
                pool,
                chooser,
                predictions,
                question: &question,
                flow,
                turn: turn.as_ref(),
                call,
            };
            if demand.wait.is_some() {
                chosen = admission.decide(chosen)?;
            } else if let Err(Obstacle::Hold(hold)) = admission.decide(chosen.clone()) {
                would_wait_for = Some(hold.lane.reason);
            }
        }
        if is_request && !pool.lanes.is_empty() {
            pool.lanes.charge(self.flow, (chosen.tokens_to_compute + REQUEST_TOKENS) as u64);
        }
        if is_request {
            pool.next_seat = chosen.seat + 1;
        }
        self.lease(stage, chosen).map(|decision| Decision { would_wait_for, ..decision })
    }

    fn lease(&mut self, stage: Stage, chosen: Selection) -> Result<Decision, Obstacle> {
        let prompt_tokens = self.prompt_tokens();
        let Self { scores, demand, now, .. } = *self;
        let marks = self.marks.filter(|_| stage.computes());
        let turn = self.turn.filter(|_| stage == Stage::Compute);
        let has_events = self.state.pools[self.pool].target(chosen.seat).is_some_and(|it| it.has_events());
        let knowledge = self.knowledge(has_events);
        // A text's next turn may come without its ids.
        let remembered =
            self.lookup.filter(|_| stage.computes() && (demand.content.is_some() || !has_events));
        let state = &mut *self.state;
        let pool = &mut state.pools[self.pool];
        let session = turn
            .and_then(|it| pool.sessions.begin(&it, self.session_marks, chosen.seat, self.flow.clone(), now));
        if stage == Stage::Compute {
            pool.usual_tokens += USUAL_TOKENS_GAIN * (chosen.tokens_to_compute - pool.usual_tokens);
        }
        let target = pool.target(chosen.seat).ok_or(RouteError::NoCandidate)?;
        let tokens_to_compute = match stage {
            Stage::DecodeAlone if !holds_nearly_all(chosen.cached_tokens, prompt_tokens) => {
                return Err(RouteError::NoCandidate.into());
            }
            Stage::Warm if target.books.is_prefilling() => return Err(RouteError::Busy.into()),
            Stage::Decode => 0,
            _ => chosen.tokens_to_compute as u32,
        };
        let number = state.next_number;
        let seat = chosen.seat;
        let hides_first_token = demand.hides_first_token;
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
                hides_first_token,
                turn: turn.map(|turn| (turn, self.flow.clone())),
                affinity: remembered.map(|it| (it.marks.all().into(), it.prompt_tokens)),
            })));
        }
        let decision = Decision {
            stream: target.stream.clone(),
            profile: target.profile.clone(),
            role: target.profile.role,
            lease: LeaseId { router: self.router.name, number },
            booked: now,
            waited: self.call.map_or(Duration::ZERO, |it| it.waited),
            is_trial: target.record.begin_trial(now),
            cached_tokens: chosen.cached_tokens,
            available_tokens: chosen.available_tokens,
            knowledge,
            forecast,
            candidates: chosen.candidates,
            would_wait_for: None,
        };
        let lease = Lease {
            id: decision.lease,
            pool: self.pool,
            seat,
            incarnation,
            prediction,
            forecast,
            session,
            booked: now,
        };
        if let Some(Lookup { marks, prompt_tokens, .. }) = remembered {
            pool.remember(seat, number, (marks, prompt_tokens), now);
        }
        state.begin(lease, tokens_to_compute, hides_first_token);
        state.totals.decisions += 1;
        if matches!(stage, Stage::Compute | Stage::DecodeAlone) {
            state.totals.prompt_tokens += prompt_tokens as u64;
            state.totals.available_tokens += decision.available_tokens as u64;
            state.totals.chosen_tokens += decision.cached_tokens as u64;
        }
        Ok(decision)
    }
}
