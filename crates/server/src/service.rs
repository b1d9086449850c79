//! Starting and stopping the whole service.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kvatlas_capture::{Recording, Rotation, Tally};
use kvatlas_fleet::{Fleet, Limits, UPKEEP_INTERVAL, Verification, VerifyMode};
use kvatlas_hash::{Backend, BackendChoice};
use kvatlas_kubernetes::Cluster;
use kvatlas_route::{Policy, Router};
use kvatlas_stream::{Endpoint, Listener};
use thiserror::Error;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::api::{Access, Api};
use crate::counters::Page;
use crate::dial_in::Switchboard;
use crate::heap::HeapTrimmer;
use crate::http::HttpServer;
use crate::picker::Grpc;
use crate::probe::Pace;
use crate::proxy::Proxy;
use crate::registry::Registry;
use crate::roster::Roster;
use crate::store::Store;
use crate::supervisor::Supervisor;
use crate::text::Text;
use crate::warm::{StateDir, WarmStart};
use crate::worker::Origin;
use crate::{HttpUrl, PickerSettings, PodSettings, ProxySettings, StoreSettings, TextSettings, WorkerSpec};

const API_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Engines are asked for their load at full pace until so long after the last decision.
const ROUTING_AFTERGLOW: Duration = Duration::from_secs(300);

/// What `kvatlas serve` was told. `docs/configuration.md` describes each setting.
pub struct Settings {
    /// Without an API, the service only records.
    pub listen: Option<SocketAddr>,
    pub workers: Vec<(String, WorkerSpec)>,
    pub events_listen: Vec<Endpoint>,
    pub state_dir: Option<PathBuf>,
    pub snapshot_interval: Duration,
    pub peers: Vec<HttpUrl>,
    pub peer_timeout: Duration,
    pub token: Option<String>,
    pub allow_unauthenticated: bool,
    pub limits: Limits,
    pub verification: Verification,
    pub hash_backend: BackendChoice,
    pub threads: NonZeroUsize,
    pub policy: Policy,
    pub enforces_compat: bool,
    pub lease_timeout: Duration,
    pub load_interval: Duration,
    pub record: Option<(PathBuf, Rotation)>,
    pub text: TextSettings,
    pub proxy: Option<ProxySettings>,
    pub picker: Option<PickerSettings>,
    pub drain_timeout: Duration,
    pub pods: Option<PodSettings>,
    pub store: Option<StoreSettings>,
}

#[derive(Debug, Error)]
#[non_exhaustive]
pub enum StartError {
    #[error(
        "--listen {0} can be reached from other machines; give --token or --token-file, or waive that with --allow-unauthenticated"
    )]
    Unprotected(SocketAddr),
    #[error("cannot use {setting}: {cause}")]
    Setting { setting: String, cause: String },
    #[error("cannot use {0}")]
    Worker(String),
}

fn unusable<E: ToString>(setting: String) -> impl FnOnce(E) -> StartError {
    |cause| StartError::Setting { setting, cause: cause.to_string() }
}

/// A running service. It reads all streams on the runtime that started it, and serves HTTP on
/// threads of its own.
pub struct Service {
    registry: Arc<Registry>,
    state_dir: Option<Arc<StateDir>>,
    http: Option<HttpServer>,
    /// The proxy and the picker.
    request_paths: Vec<HttpServer>,
    drain_timeout: Duration,
    configured: Roster,
    recording: Option<Recording>,
    tasks: JoinSet<Infallible>,
    _verifier: Option<std::sync::mpsc::Sender<()>>,
}

impl Service {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(settings: Settings) -> Result<Self, StartError> {
        let Settings { listen, token, .. } = settings;
        let is_exposed = |listen: &SocketAddr| !listen.ip().to_canonical().is_loopback() && token.is_none();
        if let Some(listen) = listen.filter(is_exposed).filter(|_| !settings.allow_unauthenticated) {
            return Err(StartError::Unprotected(listen));
        }
        let open = |path: PathBuf| StateDir::open(&path).map_err(unusable(format!("--state-dir {path:?}")));
        let state_dir = settings.state_dir.map(open).transpose()?.map(Arc::new);
        let client = crate::url::client().map_err(unusable("an HTTP client".to_owned()))?;
        let backend =
            Backend::new(settings.hash_backend).map_err(unusable("--hash-backend gpu".to_owned()))?;
        let verifies = settings.verification.mode != VerifyMode::Off;
        let record = |(path, rotation): (PathBuf, Rotation)| {
            let recording = Recording::start(&path, rotation, settings.verification.seeds.clone());
            recording
                .inspect(|_| {
                    info!(?path, "recording; the file holds prompts, and only its owner can read it")
                })
                .map_err(unusable(format!("{path:?} for recording")))
        };
        let recording = settings.record.map(record).transpose()?;
        let Settings { policy, enforces_compat, lease_timeout, load_interval, .. } = settings;
        let router = Router::new(kvatlas_route::Settings {
            policy,
            enforces_compat,
            lease_timeout,
            seed: fastrand::u64(..),
        });
        let store = settings.store.map(Store::new).transpose().map_err(unusable("--store".to_owned()))?;
        let router = store.iter().fold(router, |router, store| store.attach(router, token.as_deref()));
        let (is_routing, mut page) = (watch::Sender::new(false), Page::with_prefix("kvatlas"));
        let supervisor = Supervisor::new(&mut page);
        let registry = Arc::new(Registry::new(
            Fleet::verifying(settings.limits, settings.verification),
            (router, Pace { load_interval, is_routing: is_routing.subscribe() }),
            recording.as_ref().map(|recording| recording.recorder.clone()),
            client,
            supervisor.clone(),
        ));
        let verifier = verifies.then(|| crate::verify::start(registry.clone(), backend)).transpose();
        let _verifier = verifier.map_err(unusable("--verify".to_owned()))?;
        let mut configured = Roster::new(registry.clone(), Origin::Config);
        configured.replace(settings.workers).map_err(StartError::Worker)?;

        let takes_strangers = settings.pods.as_ref().is_none_or(|pods| !pods.dial_in);
        let (mut tasks, switchboard) = (JoinSet::new(), Switchboard::new(registry.clone(), takes_strangers));
        if let Some(pods) = settings.pods {
            let cluster =
                Cluster::new(pods.selection.clone()).await.map_err(unusable("Kubernetes".to_owned()))?;
            registry.readiness.send_modify(|it| it.awaits_pods = true);
            tasks.spawn(crate::pods::follow(cluster, pods, registry.clone()));
        }
        if let Some(store) = store {
            let registry = registry.clone();
            tasks.spawn(
                async move { registry.supervisor.clone().keep("store", || store.run(&registry)).await },
            );
        }
        for endpoint in &settings.events_listen {
            let bound = Listener::bind(endpoint).await;
            let listener = bound.map_err(unusable(format!("--events-listen {endpoint}")))?;
            info!(endpoint = %listener.endpoint(), "listening for engines");
            let (switchboard, supervisor, calls) =
                (switchboard.clone(), supervisor.clone(), Default::default());
            tasks.spawn(async move {
                supervisor.keep("listener", || switchboard.listen(&listener, &calls)).await
            });
        }
        let takes_dial_in = takes_strangers && !settings.events_listen.is_empty();
        if takes_dial_in {
            let supervisor = supervisor.clone();
            tasks.spawn(async move { supervisor.keep("upkeep", || switchboard.sweep()).await });
        }
        if state_dir.is_none() && settings.peers.is_empty() {
            registry.end_warm_start();
        }
        let text = Arc::new(Text::new(settings.text, settings.threads.get(), registry.clone(), &mut page));
        let mut request_paths = Vec::new();
        if let Some(given @ ProxySettings { listen, .. }) = settings.proxy {
            let proxy = Proxy::new(given, registry.clone(), text.clone(), &mut page);
            let server = HttpServer::start(listen, settings.threads, proxy, supervisor.clone())
                .map_err(unusable(format!("--proxy-listen {listen}")))?;
            info!(address = %server.address(), "proxying");
            request_paths.push(server);
        }
        if let Some(given @ PickerSettings { listen, .. }) = settings.picker {
            let made = Grpc::new(given, registry.clone(), text.clone(), &mut page).await;
            let (grpc, reporting) =
                made.map_err(unusable("--ext-proc-cert and --ext-proc-key".to_owned()))?;
            let server = HttpServer::start(listen, settings.threads, grpc, supervisor.clone())
                .map_err(unusable(format!("--ext-proc-listen {listen}")))?;
            info!(address = %server.address(), "picking endpoints");
            tasks.spawn(reporting);
            request_paths.push(server);
        }
        let access = match token.clone() {
            Some(token) => Access::Token(token),
            None if settings.allow_unauthenticated => Access::Unauthenticated,
            None => Access::Loopback,
        };
        let serve = |listen| {
            HttpServer::start(
                listen,
                settings.threads,
                Api::new(registry.clone(), text.clone(), page, access),
                supervisor.clone(),
            )
            .inspect(|http| info!(address = %http.address(), "listening"))
            .map_err(unusable(format!("--listen {listen}")))
        };
        let http = listen.map(serve).transpose()?;
        *registry.runtimes.lock() =
            request_paths.iter().chain(&http).flat_map(|it| it.runtimes.clone()).collect();

        if !registry.is_warm() {
            let (registry, state_dir) = (registry.clone(), state_dir.clone());
            let (peers, timeout) = (settings.peers, settings.peer_timeout);
            let warm_start = WarmStart { registry, state_dir, peers, token, timeout, takes_dial_in };
            tasks.spawn(warm_start.run().then(|()| std::future::pending()));
        }
        let own = registry.clone();
        tasks.spawn(
            supervisor.clone().keep("upkeep", move || keep_up(own.clone(), text.clone(), is_routing.clone())),
        );
        if let Some(folder) = state_dir.clone() {
            let (registry, interval) = (registry.clone(), settings.snapshot_interval);
            tasks.spawn(
                supervisor
                    .keep("snapshots", move || save_regularly(folder.clone(), registry.clone(), interval)),
            );
        }
        let drain_timeout = settings.drain_timeout;
        Ok(Self {
            registry,
            state_dir,
            http,
            request_paths,
            drain_timeout,
            configured,
            recording,
            tasks,
            _verifier,
        })
    }

    /// Where the API is served.
    pub fn address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(HttpServer::address)
    }

    /// Takes the workers of a configuration that was read again, or why it could not be.
    pub fn reconfigure(&mut self, workers: Result<Vec<(String, WorkerSpec)>, String>) {
        let outcome = workers.and_then(|workers| self.configured.replace(workers));
        self.registry.dependencies.note("config", outcome.err());
    }

    pub fn recorded(&self) -> Option<Tally> {
        self.recording.as_ref().map(|recording| recording.recorder.tally())
    }

    /// Finishes the requests under way, the capture and a last snapshot.
    pub async fn stop(mut self) -> io::Result<()> {
        self.registry.readiness.send_modify(|it| it.is_stopping = true);
        futures_util::future::join_all(self.request_paths.into_iter().map(|it| it.stop(self.drain_timeout)))
            .await;
        if let Some(api) = self.http {
            api.stop(API_DRAIN_TIMEOUT).await;
        }
        self.tasks.shutdown().await;
        let recorded = self.recording.map_or(Ok(()), Recording::finish);
        let recorded =
            recorded.map_err(|error| io::Error::other(format!("the capture is not whole: {error}")));
        // A snapshot taken during the warm start would replace a whole one with a part of it.
        match self.state_dir.filter(|_| self.registry.is_warm()) {
            Some(folder) => save(folder, self.registry).await.and(recorded),
            None => recorded,
        }
    }
}

async fn keep_up(registry: Arc<Registry>, text: Arc<Text>, is_routing: watch::Sender<bool>) {
    registry.warmed().await;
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
        let routes = last_routed.is_some_and(|then| now - then < ROUTING_AFTERGLOW);
        is_routing.send_if_modified(|before| std::mem::replace(before, routes) != routes);
        trimmer.observe(registry.fleet.memory_bytes());
    }
}

async fn save_regularly(folder: Arc<StateDir>, registry: Arc<Registry>, interval: Duration) {
    registry.warmed().await;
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
