//! The targets of all models, and the leases on them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hashbrown::HashMap;
use kvatlas_fleet::{Scores, Stream};
use parking_lot::Mutex;
use slab::Slab;

use crate::decision::{Chooser, Question, Stage};
use crate::lease::Lease;
use crate::load::Books;
use crate::pairing::holds_nearly_all;
use crate::prediction::{Marks, Predictions};
use crate::target::{Pool, Target};
use crate::{
    Ask, Contact, Decision, Ending, EngineLoad, Health, LeaseId, Load, Policy, Profile, Role, RouteError,
};

/// Past this the oldest expires early.
const MAX_LEASES: usize = 1 << 18;
/// How far one request moves a pool's idea of the usual one.
const USUAL_TOKENS_GAIN: f32 = 1.0 / 32.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub policy: Policy,
    pub lease_timeout: Duration,
    /// Only workers whose known factors agree are paired.
    pub enforces_compat: bool,
    /// Replicas must have different ones.
    pub seed: u64,
}

/// Counts since the router began, but for `leases`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub decisions: u64,
    pub prompt_tokens: u64,
    pub available_tokens: u64,
    pub chosen_tokens: u64,
    pub leases: u64,
    pub expired_leases: u64,
}

#[derive(Debug)]
pub struct Router {
    pub(crate) settings: Settings,
    /// Part of each lease's id.
    name: u64,
    /// Clients choose prompts, and so could otherwise crowd out each other's predictions.
    secret: u64,
    /// No stream's lock may be taken while this is held.
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    pools: Slab<Pool>,
    models: HashMap<String, usize>,
    /// By their numbers, which is the order in which they expire.
    leases: BTreeMap<u64, Lease>,
    predictions: Predictions,
    chooser: Chooser,
    incarnations: u64,
    totals: Totals,
}

impl Router {
    pub fn new(settings: Settings) -> Self {
        let mut rng = Rng::with_seed(settings.seed);
        let (name, secret) = (rng.u64(..), rng.u64(..));
        let state = State {
            pools: Slab::new(),
            models: HashMap::new(),
            leases: BTreeMap::new(),
            predictions: Predictions::default(),
            chooser: Chooser::new(rng),
            incarnations: 0,
            totals: Totals::default(),
        };
        Self { settings, name, secret, state: Mutex::new(state) }
    }

    /// Makes a stream a target, or gives it another profile.
    pub fn enrol(&self, stream: &Arc<Stream>, profile: Arc<Profile>) {
        let (restarts, state) = (stream.vitals().restarts, &mut *self.state.lock());
        if let Some(target) = state.target_of(stream) {
            if std::mem::replace(&mut target.profile, profile).role != target.profile.role {
                state.pools[state.models[stream.model()]].review_roles();
            }
            return;
        }
        let new_pool = || state.pools.insert(Pool::new(state.chooser.rng.usize(..1 << 16)));
        let pool = *state.models.entry_ref(stream.model()).or_insert_with(new_pool);
        state.pools[pool].is_split |= profile.role != Role::Both;
        let targets = &mut state.pools[pool].targets;
        targets.resize_with(targets.len().max(stream.seat() + 1), || None);
        state.incarnations += 1;
        targets[stream.seat()] = Some(Target {
            stream: stream.clone(),
            profile,
            contact: Contact::Never,
            incarnation: state.incarnations,
            restarts,
            books: Books::default(),
            pressure: 0.0,
        });
    }

    /// Ends a target and its leases. Call it before the stream is closed, which frees its seat.
    pub fn withdraw(&self, stream: &Stream) {
        let state = &mut *self.state.lock();
        let Some(incarnation) = state.target_of(stream).map(|target| target.incarnation) else { return };
        state.void_leases(stream, incarnation);
        let pool = state.models[stream.model()];
        let targets = &mut state.pools[pool].targets;
        targets[stream.seat()] = None;
        while targets.pop_if(|last| last.is_none()).is_some() {}
        if targets.is_empty() {
            state.pools.remove(pool);
            state.models.remove(stream.model());
        } else if state.pools[pool].is_split {
            state.pools[pool].review_roles();
        }
    }

    /// Chooses a target for the prompt that was scored, and books it there.
    pub fn route(&self, scores: &Scores, ask: Ask, now: Instant) -> Result<Decision, RouteError> {
        self.route_for(Stage::Compute, scores, ask, now)
    }

    /// Books the same target, unless that has a prefill under way. It is not counted as a request.
    pub fn route_when_idle(
        &self,
        scores: &Scores,
        ask: Ask,
        now: Instant,
    ) -> Result<Option<Decision>, RouteError> {
        self.book(Stage::Warm, scores, ask, now)
    }

    pub(crate) fn route_for(
        &self,
        stage: Stage,
        scores: &Scores,
        ask: Ask,
        now: Instant,
    ) -> Result<Decision, RouteError> {
        self.book(stage, scores, ask, now)?.ok_or(RouteError::NoCandidate)
    }

    /// One profile for each role and group that could be used, or `None` if the model's workers have no roles.
    pub(crate) fn kinds_of_workers(&self, model: &str, ask: Ask) -> Option<Vec<Arc<Profile>>> {
        let (state, mut kinds) = (self.state.lock(), Vec::<Arc<Profile>>::new());
        let pool = Some(&state.pools[*state.models.get(model)?]).filter(|pool| pool.is_split)?;
        for target @ Target { stream, profile, .. } in pool.targets.iter().flatten() {
            let is_new =
                kinds.iter().all(|it| (it.role, it.compat.hash()) != (profile.role, profile.compat.hash()));
            if is_new
                && profile.is_ready()
                && target.health() != Health::Unhealthy
                && ask.admits.is_none_or(|ok| ok(stream, profile))
            {
                kinds.push(profile.clone());
            }
        }
        Some(kinds)
    }

    /// `None` if the chosen target does not meet the stage's condition.
    fn book(
        &self,
        stage: Stage,
        scores: &Scores,
        ask: Ask,
        now: Instant,
    ) -> Result<Option<Decision>, RouteError> {
        let policy = if matches!(stage, Stage::Compute | Stage::Warm) {
            self.settings.policy
        } else {
            Policy::LeastLoad
        };
        let marks = (policy == Policy::Default).then(|| Marks::of(scores.model, &scores.prompt, self.secret));
        let prompt_tokens = scores.prompt.tokens.len() + ask.unscored_tokens;
        let question =
            Question { policy, stage, scores: &scores.rows, marks: marks.as_ref(), prompt_tokens, ask, now };
        let state = &mut *self.state.lock();
        let pool_key = *state.models.get(scores.model).ok_or(RouteError::NoCandidate)?;
        let pool = &mut state.pools[pool_key];
        let choice = state.chooser.choose(pool, &state.predictions, &question)?;
        if stage == Stage::Compute {
            pool.turn = choice.seat + 1;
            pool.usual_tokens += USUAL_TOKENS_GAIN * (choice.tokens_to_compute - pool.usual_tokens);
        }
        let target = pool.target(choice.seat).ok_or(RouteError::NoCandidate)?;
        let tokens_to_compute = match stage {
            Stage::DecodeAlone if !holds_nearly_all(choice.cached_tokens, prompt_tokens) => return Ok(None),
            Stage::Warm if target.books.is_prefilling() => return Ok(None),
            Stage::Decode => 0,
            _ => choice.tokens_to_compute as u32,
        };
        let (number, seat, incarnation) = (state.totals.decisions, choice.seat, target.incarnation);
        target.books.book(number, tokens_to_compute, now);
        let prediction = marks
            .and_then(|marks| state.predictions.add(&marks, choice.cached_tokens, (seat, incarnation), now));
        let decision = Decision {
            stream: target.stream.clone(),
            profile: target.profile.clone(),
            lease: LeaseId { router: self.name, number },
            cached_tokens: choice.cached_tokens,
            available_tokens: choice.available_tokens,
            candidates: choice.candidates,
        };
        state.leases.insert(number, Lease { pool: pool_key, seat, incarnation, prediction, booked: now });
        if state.leases.len() > MAX_LEASES {
            state.expire_oldest(now);
        }
        state.totals.decisions += 1;
        if matches!(stage, Stage::Compute | Stage::DecodeAlone) {
            state.totals.prompt_tokens += prompt_tokens as u64;
            state.totals.available_tokens += decision.available_tokens as u64;
            state.totals.chosen_tokens += decision.cached_tokens as u64;
        }
        Ok(Some(decision))
    }

    /// Whether or not the lease has ended since.
    pub fn has_issued(&self, id: LeaseId) -> bool {
        id.router == self.name && id.number < self.state.lock().totals.decisions
    }

    /// The prefill is over. Like a release, this does nothing to a lease that has ended.
    pub fn first_token(&self, id: LeaseId, now: Instant) {
        let State { leases, pools, predictions, .. } = &mut *self.state.lock();
        let Some(lease) = leases.get(&id.number).filter(|_| id.router == self.name) else { return };
        lease.prediction.inspect(|&prediction| predictions.await_events(prediction, now));
        if let Some(target) = holder_of(pools, lease) {
            target.books.end_prefill(id.number, true, now);
        }
    }

    pub fn release(&self, id: LeaseId, ending: Ending, now: Instant) {
        if id.router == self.name {
            self.state.lock().release(id.number, ending, now);
        }
    }

    /// Takes in what a stream's engine says of its load.
    pub fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        let state = &mut *self.state.lock();
        let usual_tokens =
            state.models.get(stream.model()).map_or(0.0, |&pool| state.pools[pool].usual_tokens);
        if let Some(target) = state.target_of(stream) {
            target.books.report(load, usual_tokens, now);
        }
    }

    pub fn report_contact(&self, stream: &Stream, contact: Contact) {
        if let Some(target) = self.state.lock().target_of(stream) {
            target.contact = contact;
        }
    }

    /// The engine is another process now, so nothing booked on it is under way any longer.
    pub fn report_restart(&self, stream: &Stream) {
        self.state.lock().reincarnate(stream);
    }

    pub fn standing(&self, stream: &Stream, now: Instant) -> Option<(Health, Load)> {
        self.state.lock().target_of(stream).map(|target| (target.health(), target.books.load(now)))
    }

    pub fn totals(&self) -> Totals {
        let state = self.state.lock();
        Totals { leases: state.leases.len() as u64, ..state.totals }
    }

    /// Expires leases, and notices restarts and evictions. Call it after the fleet's upkeep.
    pub fn upkeep(&self, now: Instant) {
        let streams: Vec<_> = {
            let state = self.state.lock();
            let targets = state.pools.iter().flat_map(|(_, pool)| pool.targets.iter().flatten());
            targets.map(|target| target.stream.clone()).collect()
        };
        let vitals: HashMap<_, _> = streams.iter().map(|stream| (stream.id(), stream.vitals())).collect();
        let (state, mut restarted) = (&mut *self.state.lock(), Vec::new());
        for (_, pool) in &mut state.pools {
            let mut evicted_last_used = Vec::new();
            for target in pool.targets.iter_mut().flatten() {
                let vitals = vitals.get(&target.stream.id());
                evicted_last_used.push(vitals.and_then(|vitals| vitals.evicted_last_used));
                if let Some(vitals) = vitals.filter(|vitals| vitals.restarts != target.restarts) {
                    target.restarts = vitals.restarts;
                    restarted.push(target.stream.clone());
                }
                target.books.expire(now);
            }
            pool.weigh_evictions(&evicted_last_used, now);
        }
        restarted.iter().for_each(|stream| state.reincarnate(stream));
        let is_due =
            |lease: &Lease| now.saturating_duration_since(lease.booked) >= self.settings.lease_timeout;
        while state.leases.first_key_value().is_some_and(|(_, lease)| is_due(lease)) {
            state.expire_oldest(now);
        }
    }
}

impl State {
    fn target_of(&mut self, stream: &Stream) -> Option<&mut Target> {
        let pool = &mut self.pools[*self.models.get(stream.model())?];
        pool.target(stream.seat()).filter(|target| target.stream.id() == stream.id())
    }

    fn release(&mut self, number: u64, ending: Ending, now: Instant) {
        let Some(lease) = self.leases.remove(&number) else { return };
        match (lease.prediction, ending) {
            (Some(prediction), Ending::Served) => self.predictions.await_events(prediction, now),
            (Some(prediction), Ending::Failed) => self.predictions.end_by(prediction, now),
            (None, _) => {}
        }
        let Some(target) = holder_of(&mut self.pools, &lease) else { return };
        target.books.end_prefill(number, false, now);
        target.books.release();
    }

    fn expire_oldest(&mut self, now: Instant) {
        if let Some((&number, _)) = self.leases.first_key_value() {
            self.release(number, Ending::Failed, now);
            self.totals.expired_leases += 1;
        }
    }

    fn reincarnate(&mut self, stream: &Stream) {
        let Some(before) = self.target_of(stream).map(|target| target.incarnation) else { return };
        self.void_leases(stream, before);
        self.incarnations += 1;
        let next = self.incarnations;
        if let Some(target) = self.target_of(stream) {
            (target.incarnation, target.books) = (next, Books::default());
        }
    }

    fn void_leases(&mut self, stream: &Stream, incarnation: u64) {
        if self.target_of(stream).is_some_and(|target| target.books.has_leases()) {
            self.leases.retain(|_, lease| lease.incarnation != incarnation);
        }
    }
}

fn holder_of<'a>(pools: &'a mut Slab<Pool>, lease: &Lease) -> Option<&'a mut Target> {
    pools.get_mut(lease.pool)?.target(lease.seat).filter(|target| target.incarnation == lease.incarnation)
}
