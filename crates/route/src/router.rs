//! The targets of all models, and the leases on them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use kvatlas_fleet::{Stream, Vitals};
use parking_lot::Mutex;

use crate::decision::Chooser;
use crate::ejection::Record;
use crate::lease::Lease;
use crate::load::Books;
use crate::sharing::{Notice, Sharing};
use crate::state::{State, holder_of};
use crate::target::{Pool, Target};
use crate::{
    Contact, Ending, EngineLoad, Forecast, Health, LeaseId, Load, Policy, Profile, QueueLimits, Role,
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub policy: Policy,
    pub lease_timeout: Duration,
    /// Only workers whose known factors agree are paired.
    pub enforces_compat: bool,
    /// Replicas must have different ones.
    pub seed: u64,
    pub queue_limits: QueueLimits,
}

/// Counts since the router began, but for `leases`, `shared_leases` and `other_replicas`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub decisions: u64,
    pub prompt_tokens: u64,
    pub available_tokens: u64,
    pub chosen_tokens: u64,
    pub leases: u64,
    pub expired_leases: u64,
    /// Those of the replicas that are heard.
    pub shared_leases: u64,
    pub other_replicas: u64,
}

/// One target at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    pub health: Health,
    pub load: Load,
    /// Since when its requests fail, and whether it has been ejected for that.
    pub failing_since: Option<(Instant, bool)>,
    /// As its engine tells it, or else as its events have shown it.
    pub capacity_tokens: Option<u64>,
}

#[derive(Debug)]
pub struct Router {
    pub(crate) settings: Settings,
    /// Part of each lease's id.
    pub(crate) name: u64,
    /// Clients choose prompts, and so could otherwise crowd out each other's predictions.
    pub(crate) secret: u64,
    /// No stream's lock may be taken while this is held.
    pub(crate) state: Mutex<State>,
    pub(crate) has_waiters: AtomicBool,
}

impl Router {
    pub fn new(settings: Settings) -> Self {
        let mut rng = Rng::with_seed(settings.seed);
        let (name, secret) = (rng.u64(..), rng.u64(..));
        let state = State { name, chooser: Chooser::new(rng), ..State::default() };
        Self { settings, name, secret, state: Mutex::new(state), has_waiters: false.into() }
    }

    /// Makes a stream a target, or gives it another profile.
    pub fn enrol(&self, stream: &Arc<Stream>, profile: Arc<Profile>) {
        let Vitals { restarts, clears, .. } = stream.vitals();
        let state = &mut *self.state.lock();
        if let Some(target) = state.target_of(stream) {
            if std::mem::replace(&mut target.profile, profile).role != target.profile.role {
                state.pools[state.models[stream.model()]].review_roles();
            }
            return;
        }
        let new_pool = || state.pools.insert(Pool::new(state.chooser.rng.usize(..1 << 16)));
        let pool = *state.models.entry_ref(stream.model()).or_insert_with(new_pool);
        state.pools[pool].is_split |= profile.role != Role::Both;
        state.pools[pool].may_lack_events = true;
        state.pools[pool].seats.entry_ref(stream.worker()).or_default().push(stream.seat());
        let targets = &mut state.pools[pool].targets;
        targets.resize_with(targets.len().max(stream.seat() + 1), || None);
        state.incarnations += 1;
        targets[stream.seat()] = Some(Target {
            stream: stream.clone(),
            profile,
            contact: Contact::Never,
            incarnation: state.incarnations,
            restarts,
            clears,
            books: Books::default(),
            record: Record::default(),
            pressure: 0.0,
            capacity_tokens: None,
            told_capacity_tokens: None,
            reserved_for: None,
        });
    }

    /// Ends a target and its leases. Call it before the stream is closed, which frees its seat.
    pub fn withdraw(&self, stream: &Stream) {
        let state = &mut *self.state.lock();
        let Some(incarnation) = state.target_of(stream).map(|target| target.incarnation) else { return };
        state.void_leases(stream, incarnation);
        let pool = state.models[stream.model()];
        let Pool { targets, seats, .. } = &mut state.pools[pool];
        if let EntryRef::Occupied(mut own) = seats.entry_ref(stream.worker()) {
            own.get_mut().retain(|seat| *seat != stream.seat());
            if own.get().is_empty() {
                own.remove();
            }
        }
        targets[stream.seat()] = None;
        while targets.pop_if(|last| last.is_none()).is_some() {}
        if targets.is_empty() {
            state.queue.call_all_of(pool, &mut state.pools);
            state.pools.remove(pool);
            state.models.remove(stream.model());
        } else if state.pools[pool].is_split {
            state.pools[pool].review_roles();
        }
    }

    /// Whether or not the lease has ended since. If it shares, any other router's may be a peer's.
    pub fn may_know(&self, id: LeaseId) -> bool {
        let state = self.state.lock();
        if self.has_given(id) { id.number < state.next_number } else { state.sharing.is_some() }
    }

    pub fn has_given(&self, id: LeaseId) -> bool {
        id.router == self.name
    }

    /// With its stream, while the lease lasts.
    pub fn forecast(&self, id: LeaseId) -> Option<(Arc<Stream>, Forecast)> {
        let state = &mut *self.state.lock();
        let lease = state.leases.get(&state.number_of(id)?)?;
        Some((holder_of(&mut state.pools, lease)?.stream.clone(), lease.forecast?))
    }

    /// The prefill is over. Like a release, this does nothing to a lease that has ended.
    pub fn first_token(&self, id: LeaseId, now: Instant) {
        let mut state = self.state.lock();
        state.first_token(id, now);
        state.pass_on(id, Notice::FirstToken(id));
    }

    pub fn release(&self, id: LeaseId, ending: Ending, now: Instant) {
        let mut state = self.state.lock();
        state.release(id, ending, now);
        state.pass_on(id, Notice::Released(id, ending));
    }

    /// Takes in what a stream's engine says of its load.
    pub fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        let state = &mut *self.state.lock();
        let usual_tokens =
            state.models.get(stream.model()).map_or(0.0, |&pool| state.pools[pool].usual_tokens);
        if let Some(target) = state.target_of(stream) {
            target.told_capacity_tokens = load.capacity_tokens;
            target.books.report(load, usual_tokens, now);
        }
    }

    /// The targets whose engines may have news of their load. Without events, other routers' requests show only there.
    pub fn streams_to_ask(&self, now: Instant) -> Vec<Arc<Stream>> {
        let state = self.state.lock();
        let targets = state.pools.iter().flat_map(|(_, pool)| pool.targets.iter().flatten());
        let has_news = |it: &&Target| it.books.wants_report(now) || !it.stream.state().is_connected();
        targets.filter(has_news).map(|it| it.stream.clone()).collect()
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

    pub fn standing(&self, stream: &Stream, now: Instant) -> Option<Standing> {
        self.state.lock().target_of(stream).map(|target| Standing {
            health: target.health(),
            load: target.books.load(now),
            failing_since: target.record.failing_since(),
            capacity_tokens: target.told_capacity_tokens.or(target.capacity_tokens),
        })
    }

    /// Whether some target can be sent a request over HTTP.
    pub fn has_usable_url(&self) -> bool {
        let state = self.state.lock();
        let mut targets = state.pools.iter().flat_map(|(_, pool)| pool.targets.iter().flatten());
        targets.any(|it| it.profile.url.is_some() && it.contact == Contact::Answering)
    }

    pub fn totals(&self) -> Totals {
        let state = self.state.lock();
        let (other_replicas, shared) =
            state.sharing.as_ref().map(Sharing::peers_and_their_leases).unwrap_or_default();
        let [leases, shared_leases, other_replicas] =
            [state.leases.len() - shared, shared, other_replicas].map(|count| count as u64);
        Totals { leases, shared_leases, other_replicas, ..state.totals }
    }

    /// Expires leases, and notices restarts and evictions. Call it after the fleet's upkeep.
    pub fn upkeep(&self, now: Instant) {
        let streams: Vec<_> = {
            let state = self.state.lock();
            let targets = state.pools.iter().flat_map(|(_, pool)| pool.targets.iter().flatten());
            targets.map(|target| target.stream.clone()).collect()
        };
        let vitals: HashMap<_, _> = streams.iter().map(|stream| (stream.id(), stream.vitals())).collect();
        let state = &mut *self.state.lock();
        let mut restarted = Vec::new();
        let replicas = 1 + state.sharing.as_ref().map_or(0, |it| it.peers_and_their_leases().0);
        for (_, pool) in &mut state.pools {
            let mut evicted_last_used = Vec::new();
            pool.may_lack_events = pool.targets.iter().flatten().any(|it| !it.has_events());
            for target in pool.targets.iter_mut().flatten() {
                let vitals = vitals.get(&target.stream.id());
                if vitals.is_some_and(|it| std::mem::replace(&mut target.clears, it.clears) != it.clears) {
                    pool.affinity.forget_seat(target.stream.seat());
                }
                let presumed =
                    pool.affinity.evicted_last_used(target.stream.seat()).filter(|_| !target.has_events());
                evicted_last_used.push(presumed.or(vitals.and_then(|vitals| vitals.evicted_last_used)));
                if let Some(vitals) = vitals.filter(|vitals| vitals.restarts != target.restarts) {
                    target.restarts = vitals.restarts;
                    restarted.push(target.stream.clone());
                }
                target.capacity_tokens = vitals
                    .and_then(|vitals| vitals.capacity_tokens)
                    .or(presumed.and(target.told_capacity_tokens));
                target.books.upkeep(vitals.map_or(0, |vitals| vitals.stored_tokens), now);
                target.record.upkeep(now);
            }
            pool.weigh_evictions(&evicted_last_used, now);
            pool.review_room(replicas, now);
        }
        restarted.iter().for_each(|stream| state.reincarnate(stream));
        state.forget_silent_peers(now);
        let is_due =
            |lease: &Lease| now.saturating_duration_since(lease.booked) >= self.settings.lease_timeout;
        while state.leases.first_key_value().is_some_and(|(_, lease)| is_due(lease)) {
            state.expire_oldest(now);
        }
    }
}
