//! The workers by name, with the state that all parts of the service share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvatlas_capture::Recorder;
use kvatlas_fleet::Fleet;
use kvatlas_route::Router;
use parking_lot::Mutex;
use thiserror::Error;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::info;

use crate::dependencies::Dependencies;
use crate::follow::follow;
use crate::history::History;
use crate::probe::{Identity, Pace, probe};
use crate::readiness::Readiness;
use crate::supervisor::Supervisor;
use crate::verify::HashingTotals;
use crate::worker::{Origin, Worker};
use crate::{Engine, SpecError, WorkerSpec};

const MAX_WORKERS: usize = 16_384;

#[derive(Debug)]
pub(crate) struct Registry {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) router: Arc<Router>,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) pace: Pace,
    pub(crate) supervisor: Supervisor,
    pub(crate) client: reqwest::Client,
    pub(crate) hashing: Mutex<HashingTotals>,
    workers: Mutex<BTreeMap<String, Arc<Worker>>>,
    /// The runtime on which all streams are read.
    ingest: Handle,
    /// Those of the servers.
    pub(crate) runtimes: Mutex<Vec<Handle>>,
    pub(crate) readiness: watch::Sender<Readiness>,
    pub(crate) dependencies: Dependencies,
    pub(crate) history: Mutex<History>,
    generation: AtomicU64,
}

#[derive(Debug, Error)]
pub(crate) enum Refusal {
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
    /// Streams will be read on the current runtime.
    pub(crate) fn new(
        fleet: Fleet,
        (router, pace): (Router, Pace),
        recorder: Option<Arc<Recorder>>,
        client: reqwest::Client,
        supervisor: Supervisor,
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
            workers: Mutex::default(),
            ingest: Handle::current(),
            runtimes: Mutex::default(),
            readiness: watch::Sender::default(),
            dependencies: Dependencies::default(),
            history: Mutex::default(),
            generation: AtomicU64::new(0),
        }
    }

    /// Adds or replaces a worker. It keeps its blocks if its streams stay the same.
    pub(crate) fn register(
        &self,
        name: &str,
        origin: Origin,
        spec: WorkerSpec,
    ) -> Result<Arc<Worker>, Refusal> {
        let mut workers = self.workers.lock();
        self.register_in(&mut workers, name, origin, spec)
    }

    /// The worker that a saved one's streams belong to. What was registered since has precedence,
    /// and a worker that has left the configuration stays gone.
    pub(crate) fn revive(&self, name: &str, origin: Origin, spec: WorkerSpec) -> Option<Arc<Worker>> {
        let mut workers = self.workers.lock();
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
        let (warm, following) = (self.warmed(), follow(worker.clone(), self));
        let probing = probe(worker.clone(), self);
        let task = self.ingest.spawn(async {
            warm.await;
            tokio::join!(following, probing)
        });
        worker.own_task(task.abort_handle());
        workers.insert(name.to_owned(), worker.clone());
        info!(worker = name, model = spec.model, "registered");
        Ok(worker)
    }

    /// The worker that an engine which dials in belongs to.
    pub(crate) fn admit(&self, name: &str, takes_strangers: bool) -> Result<Arc<Worker>, Refusal> {
        let mut workers = self.workers.lock();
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
    pub(crate) fn remove_if(&self, name: &str, condition: impl FnOnce(&Worker) -> bool) -> bool {
        let mut workers = self.workers.lock();
        let removed = workers.get(name).is_some_and(|worker| condition(worker)).then(|| workers.remove(name));
        self.generation.fetch_add(1, Ordering::Relaxed);
        drop(workers);
        let Some(worker) = removed.flatten() else { return false };
        worker.close();
        info!(worker = name, "removed");
        true
    }

    /// It changes, under the workers' lock, whenever a registration does.
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Worker>> {
        self.workers.lock().get(name).cloned()
    }

    /// In the order of their names.
    pub(crate) fn workers(&self) -> Vec<Arc<Worker>> {
        self.workers.lock().values().cloned().collect()
    }

    /// That of a registered worker of the model, and of one that has told it if there is any.
    pub(crate) fn identity_of(&self, model: &str) -> Option<Arc<Identity>> {
        let workers = self.workers.lock();
        let mut identities = workers.values().filter_map(|worker| worker.identity_for(model)).peekable();
        let first = identities.peek().cloned();
        identities.find(|identity| identity.root.is_some()).or(first)
    }

    /// Each engine that serves the model, and `None` if some worker's is unknown.
    pub(crate) fn engines_of(&self, model: &str) -> BTreeSet<Option<Engine>> {
        self.workers
            .lock()
            .values()
            .filter_map(|worker| worker.identity_for(model))
            .map(|it| it.engine)
            .collect()
    }

    pub(crate) fn only_model(&self) -> Option<String> {
        <[_; 1]>::try_from(self.fleet.models()).ok().map(|[model]| model)
    }

    pub(crate) fn tasks(&self) -> usize {
        self.runtimes.lock().iter().chain([&self.ingest]).map(|it| it.metrics().num_alive_tasks()).sum()
    }
}
