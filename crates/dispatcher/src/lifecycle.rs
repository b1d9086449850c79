//! Starting and stopping a dispatcher.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kvatlas_capture::{Recording, Run, Tally};
use kvatlas_engines::{WorkerSpec, client};
use kvatlas_fleet::{Fleet, Limits, UPKEEP_INTERVAL, Verification, VerifyMode};
use kvatlas_hash::Backend;
use kvatlas_route::{QueueLimits, Router};
use kvatlas_stream::{Endpoint, Listener};
use thiserror::Error;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::Config;
use crate::config::QUEUE_LIMIT;
use crate::counters::Page;
use crate::dial_in::DialIn;
use crate::heap::{HeapTrimmer, default_limit};
use crate::incidents::Incidents;
use crate::probe::Pace;
use crate::queueing::Queueing;
use crate::registry::Registry;
use crate::runtime::{RuntimeThread, Runtimes};
use crate::snapshots::{StateDir, WarmStart};
use crate::store::Store;
use crate::supervisor::Supervisor;
use crate::text::Text;
use crate::worker::Origin;
use crate::worker_set::WorkerSet;

/// Engines are asked for their load at full pace until so long after the last decision.
const FULL_PACE_AFTER_ROUTING: Duration = Duration::from_secs(300);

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

pub(crate) fn unusable<E: ToString>(setting: &'static str) -> impl FnOnce(E) -> StartError {
    move |cause| StartError { setting, cause: cause.to_string() }
}

/// All that runs behind a [`Dispatcher`](crate::Dispatcher).
pub struct Running {
    pub registry: Arc<Registry>,
    pub page: Page,
    state_dir: Option<Arc<StateDir>>,
    configured: WorkerSet,
    recording: Option<Recording>,
    tasks: JoinSet<Infallible>,
    _verifier: Option<std::sync::mpsc::Sender<()>>,
    _threads: Vec<RuntimeThread>,
}

impl Running {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        config.check().map_err(|(setting, cause)| StartError { setting, cause })?;
        let names = (0..config.ingest_thread_count()).map(|number| format!("ingest-{number}"));
        let threads =
            [RuntimeThread::start("control".into())].into_iter().chain(names.map(RuntimeThread::batching));
        let threads = threads.collect::<io::Result<Vec<_>>>().map_err(unusable("threads"))?;
        let control = threads[0].handle.clone();
        let runtimes =
            Runtimes::new(threads[1..].iter().map(|it| it.handle.clone()).collect(), control.clone());
        let starting = control.spawn(Self::assemble(config, runtimes, threads));
        starting.await.map_err(unusable("threads"))?
    }

    /// Runs on the control runtime, which so gets its tasks and connections.
    async fn assemble(
        config: Config,
        runtimes: Runtimes,
        _threads: Vec<RuntimeThread>,
    ) -> Result<Self, StartError> {
        let open =
            |path: &PathBuf| StateDir::open(path).map(Arc::new).map_err(|error| format!("{path:?}: {error}"));
        let state_dir = config.state_dir.as_ref().map(open).transpose().map_err(unusable("state_dir"))?;
        let backend = Backend::new(config.hash_backend).map_err(unusable("hash_backend"))?;
        let record = |path: &PathBuf| {
            let run = Run { hash_seeds: config.hash_seed.clone(), policy: Some(config.policy.name().into()) };
            Recording::start(path, config.rotation, run)
                .inspect(|_| {
                    info!(?path, "recording; the file holds prompts, and only its owner can read it")
                })
                .map_err(|error| format!("{path:?}: {error}"))
        };
        let recording = config.record.as_ref().map(record).transpose().map_err(unusable("record"))?;
        let store = config.store.as_deref().map(|url| Store::new(url, &config)).transpose()?;
        let mut page = Page::with_prefix("kvatlas");
        let registry =
            Arc::new(new_registry(&config, recording.as_ref(), store.as_ref(), runtimes, &mut page)?);
        let verifier =
            (config.verify != VerifyMode::Off).then(|| crate::verify::start(registry.clone(), backend));
        let _verifier = verifier.transpose().map_err(unusable("verify"))?;
        let mut configured = WorkerSet::new(registry.clone(), Origin::Config);
        configured.replace(config.workers).map_err(unusable("workers"))?;

        let mut tasks = JoinSet::new();
        #[cfg_attr(not(feature = "kubernetes"), expect(unused_mut))]
        let mut takes_strangers = true;
        #[cfg(feature = "kubernetes")]
        if let Some(pods) = config.pods {
            takes_strangers = !pods.dial_in;
            let cluster =
                kvatlas_kubernetes::Cluster::new(pods.selection.clone()).await.map_err(unusable("pods"))?;
            registry.readiness.0.send_modify(|it| it.awaits_pods = true);
            tasks.spawn(crate::pods::follow(cluster, pods, registry.clone()));
        }
        if let Some(store) = store {
            let registry = registry.clone();
            tasks.spawn(async move { registry.supervisor.keep("store", || store.run(&registry)).await });
        }
        let takes_dial_in = takes_strangers && !config.events_listen.is_empty();
        listen_for_engines(config.events_listen, takes_strangers, &registry, &mut tasks).await?;
        if state_dir.is_none() && config.peers.is_empty() {
            registry.readiness.end_warm_start();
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
        let (own, folder) = (registry.clone(), state_dir.clone());
        tasks.spawn(async move {
            let saving =
                own.supervisor.keep("snapshots", || save_regularly(&folder, &own, config.snapshot_interval));
            let queue = own.supervisor.keep("queue", || own.poll_queue_periodically());
            tokio::join!(own.supervisor.keep("upkeep", || keep_up(&own)), saving, queue).0
        });
        Ok(Self { registry, page, state_dir, configured, recording, tasks, _verifier, _threads })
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
        match self.state_dir.filter(|_| self.registry.readiness.is_restored()) {
            Some(folder) => save(folder, self.registry).await.and(recorded),
            None => recorded,
        }
    }
}

pub(crate) fn new_registry(
    config: &Config,
    recording: Option<&Recording>,
    store: Option<&Store>,
    runtimes: Runtimes,
    page: &mut Page,
) -> Result<Registry, StartError> {
    let limits = Limits {
        memory_bytes: config.memory_limit.unwrap_or_else(|| default_limit(2)),
        silent_tier_blocks: config.silent_tier_blocks.get(),
        silent_tier_age: config.silent_tier_age,
        forget_after: config.forget_after,
    };
    let fleet =
        Fleet::verifying(limits, Verification { mode: config.verify, seeds: config.hash_seed.clone() });
    let router = Router::new(kvatlas_route::Settings {
        policy: config.policy,
        enforces_compat: config.enforce_handshake_compat,
        lease_timeout: config.lease_timeout,
        seed: fastrand::u64(..),
        queue_limits: QueueLimits {
            requests: config.queue_limit.unwrap_or(QUEUE_LIMIT),
            bytes: config.queue_bytes,
        },
    });
    let recorder = recording.map(|recording| recording.recorder.clone());
    let tls = client::tls(config.ca_file.as_deref()).map_err(unusable("ca_file"))?;
    let engine_key =
        config.engine_key.as_deref().map(client::bearer).transpose().map_err(unusable("engine_key"))?;
    Ok(Registry {
        fleet: recorder.iter().fold(fleet, |fleet, recorder| fleet.with_journal(recorder.clone())).into(),
        router: store
            .iter()
            .fold(router, |router, store| store.attach(router, config.token.as_deref()))
            .into(),
        supervisor: Supervisor::new(page),
        queueing: Queueing::new(config.has_queue().then_some(config.queue_timeout), page),
        text: Text::new(config, page),
        recorder,
        pace: Pace::new(config.load_interval),
        client: client::new(tls.clone(), None).map_err(unusable("ca_file"))?,
        engine_client: client::new(tls.clone(), engine_key.clone()).map_err(unusable("ca_file"))?,
        engine_key,
        tls,
        relisting: Default::default(),
        incidents: Incidents::new(page).into(),
        runtimes,
        hashing: Default::default(),
        workers: Default::default(),
        changing: Default::default(),
        generation: Default::default(),
        rosters: Default::default(),
        registrations: store.and_then(|store| store.registrations.clone()),
        server_runtimes: Default::default(),
        readiness: Default::default(),
        dependencies: Default::default(),
        history: Default::default(),
    })
}

async fn listen_for_engines(
    endpoints: Vec<Endpoint>,
    takes_strangers: bool,
    registry: &Arc<Registry>,
    tasks: &mut JoinSet<Infallible>,
) -> Result<(), StartError> {
    let dial_in = DialIn::new(registry.clone(), takes_strangers);
    let has_listeners = !endpoints.is_empty();
    for endpoint in endpoints {
        let bound = Listener::bind(&endpoint).await.map_err(|error| format!("{endpoint}: {error}"));
        let listener = bound.map_err(unusable("events_listen"))?;
        info!(endpoint = %listener.endpoint(), "listening for engines");
        let dial_in = dial_in.clone();
        let supervisor = registry.supervisor.clone();
        let connections = Default::default();
        tasks.spawn(
            async move { supervisor.keep("listener", || dial_in.listen(&listener, &connections)).await },
        );
    }
    if takes_strangers && has_listeners {
        let supervisor = registry.supervisor.clone();
        tasks.spawn(async move { supervisor.keep("upkeep", || dial_in.sweep()).await });
    }
    Ok(())
}

async fn keep_up(registry: &Registry) {
    registry.readiness.restored().await;
    let mut trimmer = HeapTrimmer::default();
    let mut decisions = 0;
    let mut last_routed = None;
    loop {
        sleep(UPKEEP_INTERVAL).await;
        let now = Instant::now();
        registry.fleet.upkeep(now).into_iter().for_each(|loss| registry.note_cache_loss(loss));
        registry.incidents.upkeep(now);
        registry.router.upkeep(now);
        registry.review_text();
        if registry.readiness.0.borrow().awaits_model && !registry.fleet.models().is_empty() {
            registry.readiness.0.send_modify(|it| it.awaits_model = false);
        }
        let totals = registry.router.totals();
        registry.history.lock().upkeep(totals, now);
        if std::mem::replace(&mut decisions, totals.decisions) != decisions {
            last_routed = Some(now);
        }
        registry.review_pace(last_routed.is_some_and(|then| now - then < FULL_PACE_AFTER_ROUTING), now);
        trimmer.observe(registry.fleet.memory_bytes(), registry.server_tasks() + totals.leases as usize, now);
    }
}

async fn save_regularly(folder: &Option<Arc<StateDir>>, registry: &Arc<Registry>, interval: Duration) {
    let Some(folder) = folder else { return std::future::pending().await };
    registry.readiness.restored().await;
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
