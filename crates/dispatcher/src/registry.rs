//! The workers by name, with the state that all parts of the service share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvatlas_capture::Recorder;
use kvatlas_engines::{Engine, Identity, SpecError, WorkerSpec};
use kvatlas_fleet::Fleet;
use kvatlas_route::Router;
use parking_lot::{Mutex, RwLock};
use thiserror::Error;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::info;

use crate::dependencies::Dependencies;
use crate::follow::follow;
use crate::history::History;
use crate::probe::{Pace, probe};
use crate::readiness::Readiness;
use crate::runtime::Runtimes;
use crate::supervisor::Supervisor;
use crate::verify::HashingTotals;
use crate::worker::{Origin, Worker};

const MAX_WORKERS: usize = 16_384;

#[derive(Debug)]
pub struct Registry {
    pub fleet: Arc<Fleet>,
    pub router: Arc<Router>,
    pub recorder: Option<Arc<Recorder>>,
    pub(crate) pace: Pace,
    pub supervisor: Supervisor,
    pub client: reqwest::Client,
    pub hashing: Mutex<HashingTotals>,
    workers: RwLock<BTreeMap<String, Arc<Worker>>>,
    pub(crate) runtimes: Runtimes,
    pub server_runtimes: Mutex<Vec<Handle>>,
    pub readiness: watch::Sender<Readiness>,
    pub dependencies: Dependencies,
    pub history: Mutex<History>,
    generation: AtomicU64,
}

#[derive(Debug, Error)]
pub enum Refusal {
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error("there are {MAX_WORKERS} workers already")]
    Full,
    #[error("a registered worker has that name")]
    NameTaken,
    #[error("no pod has that name")]
    NoPod,
}

impl Registry {
    pub(crate) fn new(
        fleet: Fleet,
        router: Router,
        pace: Pace,
        recorder: Option<Arc<Recorder>>,
        client: reqwest::Client,
        supervisor: Supervisor,
        runtimes: Runtimes,
    ) -> Self {
        Self {
            fleet: Arc::new(match recorder.clone() {
                Some(recorder) => fleet.with_journal(recorder),
                None => fleet,
            }),
            router: Arc::new(router),
            recorder,
            pace,
            supervisor,
            client,
            hashing: Mutex::default(),
            workers: RwLock::default(),
            runtimes,
            server_runtimes: Mutex::default(),
            readiness: watch::Sender::default(),
            dependencies: Dependencies::default(),
            history: Mutex::default(),
            generation: AtomicU64::new(0),
        }
    }

    /// Adds or replaces a worker. It keeps its blocks if its streams stay the same.
    pub fn register(&self, name: &str, origin: Origin, spec: WorkerSpec) -> Result<Arc<Worker>, Refusal> {
        let mut workers = self.workers.write();
        self.register_in(&mut workers, name, origin, spec)
    }

    /// The worker that a saved one's streams belong to. What was registered since has precedence,
    /// and a worker that has left the configuration stays gone.
    pub(crate) fn revive(&self, name: &str, origin: Origin, spec: WorkerSpec) -> Option<Arc<Worker>> {
        let mut workers = self.workers.write();
        match workers.get(name) {
            Some(worker) => Some(worker.clone()).filter(|worker| worker.view().spec.follows_like(&spec)),
            None if origin == Origin::Api => self.register_in(&mut workers, name, origin, spec).ok(),
            None => None,
        }
    }

    fn register_in(
        &self,
        workers: &mut BTreeMap<String, Arc<Worker>>,
        name: &str,
        origin: Origin,
        spec: WorkerSpec,
    ) -> Result<Arc<Worker>, Refusal> {
        spec.check(name)?;
        self.generation.fetch_add(1, Ordering::Relaxed);
        match workers.get(name) {
            Some(worker) if worker.amend(origin, &spec) => return Ok(worker.clone()),
            Some(replaced) => replaced.close(),
            None if workers.len() >= MAX_WORKERS => return Err(Refusal::Full),
            None => {}
        }
        let worker = Arc::new(Worker::new(name, origin, spec.clone(), self));
        // Opened now, so that the model is known and the ranks are listed from the first answer on.
        if let Some(model) = &spec.model {
            let sources = spec.sources()?.unwrap_or_default();
            for slot in 0..sources.len().max(1) as u32 {
                worker.stream(slot, model, sources.get(&slot));
            }
        }
        let (restored, following) = (self.restored(), follow(worker.clone(), self));
        let probing = probe(worker.clone(), self);
        let task = self.runtimes.control.spawn(async {
            restored.await;
            tokio::join!(following, probing)
        });
        worker.own_task(task.abort_handle());
        workers.insert(name.to_owned(), worker.clone());
        info!(worker = name, model = spec.model, "registered");
        Ok(worker)
    }

    /// The worker that an engine which dials in belongs to.
    pub(crate) fn admit(&self, name: &str, takes_strangers: bool) -> Result<Arc<Worker>, Refusal> {
        let mut workers = self.workers.write();
        // Older releases of llm-d leave the port out of the topic.
        let with_port = workers.range(format!("{name}:")..format!("{name};")).map(|(_, worker)| worker);
        match workers.get(name).or(with_port.take(1).find(|worker| worker.view().spec.dials_in)) {
            Some(worker) if worker.origin() == Origin::DialIn || worker.view().spec.dials_in => {
                Ok(worker.clone())
            }
            Some(_) => Err(Refusal::NameTaken),
            None if !takes_strangers => Err(Refusal::NoPod),
            None if workers.len() >= MAX_WORKERS => Err(Refusal::Full),
            None => {
                let worker = Worker::new(name, Origin::DialIn, WorkerSpec::default(), self);
                Ok(workers.entry(name.to_owned()).or_insert(Arc::new(worker)).clone())
            }
        }
    }

    /// Returns whether there was such a worker, and it met the condition.
    pub fn remove_if(&self, name: &str, condition: impl FnOnce(&Worker) -> bool) -> bool {
        let mut workers = self.workers.write();
        let removed = workers.get(name).is_some_and(|worker| condition(worker)).then(|| workers.remove(name));
        self.generation.fetch_add(1, Ordering::Relaxed);
        drop(workers);
        let Some(worker) = removed.flatten() else { return false };
        worker.close();
        info!(worker = name, "removed");
        true
    }

    /// It changes, under the workers' lock, whenever a registration does.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    pub fn get(&self, name: &str) -> Option<Arc<Worker>> {
        self.workers.read().get(name).cloned()
    }

    /// In the order of their names.
    pub fn workers(&self) -> Vec<Arc<Worker>> {
        self.workers.read().values().cloned().collect()
    }

    /// That of a registered worker of the model, and of one that has told it if there is any.
    pub(crate) fn identity_of(&self, model: &str) -> Option<Arc<Identity>> {
        let workers = self.workers.read();
        let mut identities = workers.values().filter_map(|worker| worker.identity_for(model)).peekable();
        let first = identities.peek().cloned();
        identities.find(|identity| identity.root.is_some()).or(first)
    }

    /// Each engine that serves the model, and `None` if some worker's is unknown.
    pub fn engines_of(&self, model: &str) -> BTreeSet<Option<Engine>> {
        self.workers
            .read()
            .values()
            .filter_map(|worker| worker.identity_for(model))
            .map(|it| it.engine)
            .collect()
    }

    pub fn only_model(&self) -> Option<String> {
        <[_; 1]>::try_from(self.fleet.models()).ok().map(|[model]| model)
    }

    /// The fleet's only model, if an unknown name may be an adapter of it that was loaded a moment ago.
    /// It must not be another model's, since some engines answer under any name.
    pub fn presumed_base_of(&self, name: &str) -> Option<String> {
        let is_undiscovered = |worker: &Arc<Worker>| worker.identity_and_ranks().1 == 0;
        let may_be_other = self.obstacle().is_some()
            || self.fleet.has_lost(name)
            || self.workers().iter().any(is_undiscovered);
        self.only_model().filter(|_| !may_be_other)
    }

    pub fn tasks(&self) -> usize {
        self.server_runtimes
            .lock()
            .iter()
            .chain([&self.runtimes.ingest, &self.runtimes.control])
            .map(|it| it.metrics().num_alive_tasks())
            .sum()
    }
}
