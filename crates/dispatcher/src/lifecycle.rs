//! Starting and stopping a dispatcher.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kvatlas_capture::{Recording, Tally};
use kvatlas_engines::WorkerSpec;
use kvatlas_fleet::{Fleet, Limits, UPKEEP_INTERVAL, Verification, VerifyMode};
use kvatlas_hash::Backend;
use kvatlas_kubernetes::Cluster;
use kvatlas_route::Router;
use kvatlas_stream::{Endpoint, Listener};
use thiserror::Error;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::Config;
use crate::counters::Page;
use crate::dial_in::DialIn;
use crate::heap::HeapTrimmer;
use crate::probe::Pace;
use crate::registry::Registry;
use crate::runtime::{RuntimeThread, Runtimes};
use crate::snapshots::{StateDir, WarmStart};
use crate::store::Store;
use crate::supervisor::Supervisor;
use crate::text::{Text, TextSettings};
use crate::worker::Origin;
use crate::worker_set::WorkerSet;

/// Engines are asked for their load at full pace until so long after the last decision.
const FULL_PACE_AFTER_ROUTING: Duration = Duration::from_secs(300);
const MAX_TIME: Duration = Duration::from_hours(365 * 24);

/// Why a dispatcher cannot start.
#[derive(Debug, Error)]
#[error("cannot use `{setting}`: {cause}")]
#[non_exhaustive]
pub struct StartError {
    /// The field of [`Config`] that is at fault.
    pub setting: &'static str,
    /// What is wrong with it.
    pub cause: String,
}

fn unusable<E: ToString>(setting: &'static str) -> impl FnOnce(E) -> StartError {
    move |cause| StartError { setting, cause: cause.to_string() }
}

/// All that runs behind a [`Dispatcher`](crate::Dispatcher).
pub struct Running {
    pub registry: Arc<Registry>,
    pub text: Arc<Text>,
    pub page: Page,
    state_dir: Option<Arc<StateDir>>,
    configured: WorkerSet,
    recording: Option<Recording>,
    tasks: JoinSet<Infallible>,
    _verifier: Option<std::sync::mpsc::Sender<()>>,
    _threads: [RuntimeThread; 2],
}

impl Running {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let thread = |name: &str| RuntimeThread::start(name.into()).map_err(unusable("threads"));
        let (ingest, control) = (thread("ingest")?, thread("control")?);
        let runtimes = Runtimes { ingest: ingest.handle.clone(), control: control.handle.clone() };
        let starting = runtimes.control.clone().spawn(Self::assemble(config, runtimes, [ingest, control]));
        starting.await.map_err(unusable("threads"))?
    }

    /// Runs on the control runtime, which so gets its tasks and connections.
    async fn assemble(
        config: Config,
        runtimes: Runtimes,
        _threads: [RuntimeThread; 2],
    ) -> Result<Self, StartError> {
        check_times(&config)?;
        let in_file = |path: &PathBuf, error: io::Error| format!("{path:?}: {error}");
        let open = |path| StateDir::open(&PathBuf::clone(path)).map_err(|error| in_file(path, error));
        let state_dir =
            config.state_dir.as_ref().map(open).transpose().map_err(unusable("state_dir"))?.map(Arc::new);
        let client = kvatlas_engines::url::client().map_err(unusable("workers"))?;
        let backend = Backend::new(config.hash_backend).map_err(unusable("hash_backend"))?;
        let record = |path: &PathBuf| {
            Recording::start(path, config.rotation, config.hash_seeds.clone())
                .inspect(|_| {
                    info!(?path, "recording; the file holds prompts, and only its owner can read it")
                })
                .map_err(|error| format!("{path:?}: {error}"))
        };
        let recording = config.record.as_ref().map(record).transpose().map_err(unusable("record"))?;
        let router = Router::new(kvatlas_route::Settings {
            policy: config.policy,
            enforces_compat: config.enforce_handshake_compat,
            lease_timeout: config.lease_timeout,
            seed: fastrand::u64(..),
        });
        let store = config
            .store
            .map(|url| Store::new(url, config.store_channel))
            .transpose()
            .map_err(unusable("store"))?;
        let limits = Limits {
            memory_bytes: config.memory_limit,
            silent_tier_blocks: config.silent_tier_blocks,
            silent_tier_age: config.silent_tier_age,
            forget_after: config.forget_after,
        };
        let (is_routing, mut page) = (watch::Sender::new(false), Page::with_prefix("kvatlas"));
        let supervisor = Supervisor::new(&mut page);
        let registry = Arc::new(Registry::new(
            Fleet::verifying(limits, Verification { mode: config.verify, seeds: config.hash_seeds }),
            store.iter().fold(router, |router, store| store.attach(router, config.token.as_deref())),
            Pace { load_interval: config.load_interval, is_routing: is_routing.subscribe() },
            recording.as_ref().map(|recording| recording.recorder.clone()),
            client,
            supervisor.clone(),
            runtimes,
        ));
        let verifier =
            (config.verify != VerifyMode::Off).then(|| crate::verify::start(registry.clone(), backend));
        let _verifier = verifier.transpose().map_err(unusable("verify"))?;
        let mut configured = WorkerSet::new(registry.clone(), Origin::Config);
        configured.replace(config.workers).map_err(unusable("workers"))?;

        let mut tasks = JoinSet::new();
        let takes_strangers = config.pods.as_ref().is_none_or(|pods| !pods.dial_in);
        if let Some(pods) = config.pods {
            let cluster = Cluster::new(pods.selection.clone()).await.map_err(unusable("pods"))?;
            registry.readiness.send_modify(|it| it.awaits_pods = true);
            tasks.spawn(crate::pods::follow(cluster, pods, registry.clone()));
        }
        if let Some(store) = store {
            let registry = registry.clone();
            tasks.spawn(
                async move { registry.supervisor.clone().keep("store", || store.run(&registry)).await },
            );
        }
        let takes_dial_in = takes_strangers && !config.events_listen.is_empty();
        listen_for_engines(config.events_listen, takes_strangers, &registry, &mut tasks).await?;
        if state_dir.is_none() && config.peers.is_empty() {
            registry.end_warm_start();
        } else {
            let warm_start = WarmStart {
                registry: registry.clone(),
                state_dir: state_dir.clone(),
                peers: config.peers,
                token: config.token,
                timeout: config.peer_timeout,
                takes_dial_in,
            };
            tasks.spawn(warm_start.run().then(|()| std::future::pending()));
        }
        let settings = TextSettings { tokenizers: config.tokenizers, timeout: config.tokenize_timeout };
        let text = Arc::new(Text::new(settings, config.threads.get(), registry.clone(), &mut page));
        let (own_registry, own_text) = (registry.clone(), text.clone());
        let upkeep = move || keep_up(own_registry.clone(), own_text.clone(), is_routing.clone());
        tasks.spawn(supervisor.clone().keep("upkeep", upkeep));
        if let Some(folder) = state_dir.clone() {
            let (registry, interval) = (registry.clone(), config.snapshot_interval);
            tasks.spawn(
                supervisor
                    .keep("snapshots", move || save_regularly(folder.clone(), registry.clone(), interval)),
            );
        }
        Ok(Self { registry, text, page, state_dir, configured, recording, tasks, _verifier, _threads })
    }

    /// Takes the workers of a configuration that was read again, or why it could not be.
    pub fn reconfigure(&mut self, workers: Result<Vec<(String, WorkerSpec)>, String>) {
        let outcome = workers.and_then(|workers| self.configured.replace(workers));
        self.registry.dependencies.note("config", outcome.err());
    }

    pub fn recorded(&self) -> Option<Tally> {
        self.recording.as_ref().map(|recording| recording.recorder.tally())
    }

    /// Finishes the capture and a last snapshot.
    pub async fn stop(mut self) -> io::Result<()> {
        self.tasks.shutdown().await;
        let recorded = spawn_blocking(|| self.recording.map_or(Ok(()), Recording::finish)).await?;
        let recorded =
            recorded.map_err(|error| io::Error::other(format!("the capture is not whole: {error}")));
        // A snapshot taken during the warm start would replace a whole one with a part of it.
        match self.state_dir.filter(|_| self.registry.is_restored()) {
            Some(folder) => save(folder, self.registry).await.and(recorded),
            None => recorded,
        }
    }
}

fn check_times(config: &Config) -> Result<(), StartError> {
    let times = [
        ("lease_timeout", config.lease_timeout),
        ("load_interval", config.load_interval),
        ("tokenize_timeout", config.tokenize_timeout),
        ("snapshot_interval", config.snapshot_interval),
        ("peer_timeout", config.peer_timeout),
        ("silent_tier_age", config.silent_tier_age),
        ("forget_after", config.forget_after),
    ];
    let wrong = times.into_iter().find(|&(_, time)| time.is_zero() || time > MAX_TIME);
    wrong.map_or(Ok(()), |(setting, _)| Err(unusable(setting)("it must be above zero, and at most 365 days")))
}

async fn listen_for_engines(
    endpoints: Vec<Endpoint>,
    takes_strangers: bool,
    registry: &Arc<Registry>,
    tasks: &mut JoinSet<Infallible>,
) -> Result<(), StartError> {
    let (dial_in, ingest) = (DialIn::new(registry.clone(), takes_strangers), &registry.runtimes.ingest);
    let has_listeners = !endpoints.is_empty();
    for endpoint in endpoints {
        // A socket belongs to the runtime that made it.
        let bind =
            async move { Listener::bind(&endpoint).await.map_err(|error| format!("{endpoint}: {error}")) };
        let listener =
            ingest.spawn(bind).await.map_err(unusable("threads"))?.map_err(unusable("events_listen"))?;
        info!(endpoint = %listener.endpoint(), "listening for engines");
        let (dial_in, supervisor, connections) =
            (dial_in.clone(), registry.supervisor.clone(), Default::default());
        tasks.spawn_on(
            async move { supervisor.keep("listener", || dial_in.listen(&listener, &connections)).await },
            ingest,
        );
    }
    if takes_strangers && has_listeners {
        let supervisor = registry.supervisor.clone();
        // On the same thread it cannot remove a worker that is just being admitted.
        tasks.spawn_on(async move { supervisor.keep("upkeep", || dial_in.sweep()).await }, ingest);
    }
    Ok(())
}

async fn keep_up(registry: Arc<Registry>, text: Arc<Text>, is_routing: watch::Sender<bool>) {
    registry.restored().await;
    let (mut trimmer, mut decisions, mut last_routed) = (HeapTrimmer::default(), 0, None);
    loop {
        sleep(UPKEEP_INTERVAL).await;
        let now = Instant::now();
        registry.fleet.upkeep(now);
        registry.router.upkeep(now);
        text.upkeep();
        if registry.readiness.borrow().awaits_model && !registry.fleet.models().is_empty() {
            registry.readiness.send_modify(|it| it.awaits_model = false);
        }
        let totals = registry.router.totals();
        registry.history.lock().upkeep(totals, now);
        if std::mem::replace(&mut decisions, totals.decisions) != decisions {
            last_routed = Some(now);
        }
        let routes = last_routed.is_some_and(|then| now - then < FULL_PACE_AFTER_ROUTING);
        is_routing.send_if_modified(|before| std::mem::replace(before, routes) != routes);
        trimmer.observe(registry.fleet.memory_bytes());
    }
}

async fn save_regularly(folder: Arc<StateDir>, registry: Arc<Registry>, interval: Duration) {
    registry.restored().await;
    loop {
        sleep(interval).await;
        if let Err(error) = save(folder.clone(), registry.clone()).await {
            warn!(%error, "the last snapshot stays");
        }
    }
}

async fn save(folder: Arc<StateDir>, registry: Arc<Registry>) -> io::Result<()> {
    spawn_blocking(move || folder.save(&registry)).await?
}
