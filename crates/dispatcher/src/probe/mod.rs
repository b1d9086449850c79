//! Asking a worker that has a URL whether it is well, and how busy.

mod health;
mod numbering;
mod pace;
mod weights;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kvatlas_engines::{EngineApi, Identity, LiveState, ModelList, Reading, RequestError, WorkerSpec};
use kvatlas_route::Contact;
use tokio::time::sleep;

use self::health::{HealthCheck, Verdict};
pub(crate) use self::pace::Pace;
use self::pace::Phase;
use self::weights::{AdapterWatch, Clears, WeightWatch};
use crate::incidents::Incident;
use crate::outage::{Outage, OutageKind};
use crate::registry::Registry;
use crate::worker::Worker;

/// SGLang may answer a health check by generating a token.
const HEALTH_INTERVAL: Duration = Duration::from_secs(2);
/// For an engine that does not tell its load.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);

struct Probe<'a> {
    worker: &'a Worker,
    registry: &'a Registry,
    is_asleep: AtomicBool,
    has_restarted: AtomicBool,
    load_phase: Phase,
    health_phase: Phase,
}

/// Runs until it is dropped.
pub(crate) async fn probe(worker: &Worker, registry: &Registry) -> Infallible {
    let [load_phase, health_phase] = Phase::random_pair();
    let probe = Probe {
        worker,
        registry,
        is_asleep: false.into(),
        has_restarted: false.into(),
        load_phase,
        health_phase,
    };
    registry.supervisor.keep("probe", || probe.run()).await
}

impl Probe<'_> {
    async fn run(&self) {
        loop {
            let amended = self.worker.amended.notified();
            let spec = self.worker.view().spec;
            let Some(url) = &spec.url else {
                amended.await;
                continue;
            };
            let _counted = self.registry.pace.count_worker();
            let engine = EngineApi { url, client: &self.registry.engine_client };
            tokio::select! {
                () = amended => {}
                () = Box::pin(self.follow_health(engine, &spec)) => {}
                () = Box::pin(self.follow_load(engine)) => {}
                () = Box::pin(numbering::follow(self.worker, engine)) => {}
            }
        }
    }

    async fn follow_health(&self, engine: EngineApi<'_>, spec: &WorkerSpec) {
        let pace = &self.registry.pace;
        let mut identity_due = None::<Instant>;
        let mut incarnation = None;
        let mut restarts = 0;
        let mut check = HealthCheck::default();
        let mut weights = WeightWatch::default();
        let mut adapters = AdapterWatch::default();
        loop {
            let activity = &self.worker.activity;
            let before = self.worker.contact();
            let verdict = Box::pin(check.run(engine, before == Contact::Answering, self.worker)).await;
            let is_silent = matches!(verdict, Verdict::Silent(_));
            let fault = match verdict {
                Verdict::Unknown => {
                    sleep(HEALTH_INTERVAL).await;
                    continue;
                }
                Verdict::Well => None,
                Verdict::Failing(error) | Verdict::Silent(error) => Some(error),
            };
            activity.is_silent.store(is_silent && before != Contact::Never, Ordering::Relaxed);
            let is_reachable = fault.as_ref().is_none_or(|error| error.has_connected);
            let (contact, outage) = match fault {
                Some(error @ RequestError { status: None, .. })
                    if self.worker.contact() == Contact::Never =>
                {
                    (Contact::Never, Some(error.into()))
                }
                Some(error) => (Contact::Failing, Some(error.into())),
                None if self.is_asleep.load(Ordering::Relaxed) => {
                    (Contact::Failing, Some(Outage::new(OutageKind::Asleep, "it is asleep")))
                }
                None => (Contact::Answering, None),
            };
            let seen_in_events = self.worker.streams().iter().map(|stream| stream.vitals().restarts).sum();
            let has_restarted = std::mem::replace(&mut restarts, seen_in_events) != restarts;
            // A worker that was away may have come back as another.
            if contact != Contact::Answering
                || self.has_restarted.swap(false, Ordering::Relaxed)
                || has_restarted
                || self.worker.contact() != contact
            {
                incarnation = None;
                self.worker.note_numbering(None);
            }
            let is_due = self.worker.is_doubted.swap(false, Ordering::Relaxed)
                || identity_due.is_none_or(|due| Instant::now() > due);
            if contact == Contact::Answering && (incarnation.is_none() || is_due) {
                let number = *incarnation.get_or_insert_with(|| fastrand::u64(1..));
                let before = self.worker.identity_and_ranks().0;
                let asked = Box::pin(Identity::ask(engine, spec, number)).await;
                identity_due = asked.is_ok().then(|| Instant::now() + pace.for_settings());
                match asked {
                    Ok(identity) => {
                        identity.listing.clone().into_iter().for_each(|it| self.worker.note_listing(it));
                        self.worker.note_identity(identity)
                    }
                    Err(_) if before.incarnation != number => self.worker.note_identity(before.outdated()),
                    Err(_) => {}
                }
            }
            let identity = self.worker.identity_and_ranks().0;
            if identity.incarnation == 0 {
                self.worker.note_identity(identity.untold(spec, is_reachable));
            }
            if contact == Contact::Answering {
                Box::pin(self.review_weights(engine, &identity, (&mut weights, &mut adapters))).await;
            }
            self.worker.note_contact(contact, outage);
            self.await_next_check(contact).await;
        }
    }

    async fn await_next_check(&self, contact: Contact) {
        let pace = &self.registry.pace;
        let least = pace.load_interval.min(HEALTH_INTERVAL);
        if contact != Contact::Answering {
            return pace.pause(least, self.health_phase).await;
        }
        // An engine that dies closes its event sockets, which brings a check at once.
        let has_events = self.worker.streams().iter().all(|it| it.state().is_connected());
        let is_stretched = has_events && pace.for_quiet_worker() > pace.load_interval;
        let interval = if is_stretched { pace.for_quiet_worker() } else { Duration::ZERO };
        pace.pause_unless(
            interval.max(least + HEALTH_INTERVAL),
            self.health_phase,
            &self.worker.check_now,
            least,
        )
        .await
    }

    async fn review_weights(
        &self,
        engine: EngineApi<'_>,
        identity: &Identity,
        (weights, adapters): (&mut WeightWatch, &mut AdapterWatch),
    ) {
        let streams = self.worker.streams();
        let clears = Clears::of(&streams);
        if let Some(LiveState { weight_version, role }) = identity.live_state(engine).await {
            weights.observe(weight_version, clears, &streams);
            if role.zip(identity.role).is_some_and(|(now, before)| now != before) {
                self.worker.doubt_identity();
            }
        }
        if adapters.is_needed(identity, &streams)
            && let Ok(Some(list)) = ModelList::ask_if_shown(engine).await
        {
            self.worker.note_listing(list.listing());
            let listed = list.ask_adapters(engine, identity.engine).await.ok();
            let paths = listed.and_then(|listed| adapters.observe(listed, identity, &streams));
            paths.into_iter().for_each(|paths| self.worker.note_adapter_paths(paths));
        }
    }

    async fn follow_load(&self, engine: EngineApi<'_>) {
        let pace = &self.registry.pace;
        let mut known_route = None;
        let mut started = None;
        let mut progress = None;
        let mut weights = WeightWatch::default();
        loop {
            let identity = self.worker.identity_and_ranks().0;
            let routes = identity.quirks().load_routes;
            if routes.is_empty() || (identity.engine.is_none() && self.worker.contact() == Contact::Never) {
                sleep(pace.load_interval).await;
                continue;
            }
            let routes =
                routes.iter().copied().filter(move |&route| known_route.is_none_or(|known| known == route));
            known_route = None;
            for route in routes {
                let clears = Clears::of(&self.worker.streams());
                match route.read(engine).await {
                    Ok(Some(reading)) if !reading.ranks.is_empty() => {
                        known_route = Some(route);
                        let has_restarted = reading
                            .started
                            .is_some_and(|now| started.replace(now).is_some_and(|then| then != now));
                        weights.observe(reading.weight_updates.to_string(), clears, &self.worker.streams());
                        self.pass_on(&reading, has_restarted);
                        self.note_progress(&reading, &mut progress);
                        break;
                    }
                    Err(RequestError { status: None, .. }) => {
                        self.worker.check_now.notify_one();
                        break;
                    }
                    _ => {
                        let is_asleep = identity.is_asleep(engine).await;
                        self.pass_on(&Reading { is_asleep, ..Reading::default() }, false);
                    }
                }
            }
            let is_mute =
                known_route.is_none() && self.worker.contact() == Contact::Answering && started.is_none();
            let least = pace.load_interval.max(if is_mute { SEARCH_INTERVAL } else { Duration::ZERO });
            pace.pause_unless(
                least.max(pace.for_quiet_worker()),
                self.load_phase,
                &self.worker.report_wanted,
                least,
            )
            .await;
        }
    }

    fn note_progress(&self, reading: &Reading, before: &mut Option<f64>) {
        let activity = &self.worker.activity;
        if std::mem::replace(before, reading.progress)
            .zip(reading.progress)
            .is_some_and(|(then, now)| then != now)
        {
            activity.note_progress(Instant::now());
            activity.tells_progress.store(true, Ordering::Relaxed);
        }
    }

    fn pass_on(&self, reading: &Reading, has_restarted: bool) {
        self.has_restarted.fetch_or(has_restarted, Ordering::Relaxed);
        if has_restarted && self.worker.restarts.lock().note_in_metrics() {
            self.registry.incidents.note(Incident::Restart, &self.worker.name, None, None);
        }
        if self.is_asleep.swap(reading.is_asleep, Ordering::Relaxed) != reading.is_asleep || has_restarted {
            self.worker.check_now.notify_one();
        }
        let streams = self.worker.streams();
        let router = &self.worker.router;
        let has_untold_tier = self.worker.identity_and_ranks().0.has_untold_tier;
        for stream in &streams {
            if has_restarted {
                router.report_restart(stream);
            }
            // It announces the clear of its GPU only with its next request, and that of its other tiers never.
            if reading.is_asleep {
                stream.presume_emptied();
            }
            let load =
                if streams.len() == 1 { reading.total() } else { reading.ranks.get(&stream.rank()).copied() };
            if let Some(mut load) = load {
                load.capacity_tokens.take_if(|_| has_untold_tier);
                router.report_load(stream, load, Instant::now());
                if let Some((recorder, tokens)) = self.registry.recorder.as_ref().zip(load.capacity_tokens) {
                    recorder.capacity(stream.id(), tokens);
                }
            }
        }
    }
}
