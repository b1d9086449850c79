//! The workers by name, and the one way from a prompt to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use dashmap::DashMap;
use kvatlas_capture::{Booking, Recorder, Routed};
use kvatlas_engines::{SpecError, WorkerSpec};
use kvatlas_fleet::{Fleet, ModelError, Prompt, Scores};
use kvatlas_route::{Demand, Plan, Purpose, Reason, RouteError, Router, Submitted, WaiterId};
use parking_lot::Mutex;
use reqwest::header::HeaderValue;
use thiserror::Error;
use tokio::runtime::Handle;
use tokio_rustls::rustls::ClientConfig;
use tracing::info;

use crate::dependencies::Dependencies;
use crate::follow::follow;
use crate::history::History;
use crate::incidents::Incidents;
use crate::names::Relisting;
use crate::probe::{Pace, probe};
use crate::queueing::Queueing;
use crate::readiness::Readiness;
use crate::rosters::Rosters;
use crate::runtime::Runtimes;
use crate::store::Registrations;
use crate::supervisor::Supervisor;
use crate::text::Text;
use crate::verify::HashingTotals;
use crate::worker::{Origin, Worker};
use crate::{Leg, Ticket};

const MAX_WORKERS: usize = 16_384;

#[derive(derive_more::Debug)]
#[debug("Registry")]
pub struct Registry {
    pub fleet: Arc<Fleet>,
    pub router: Arc<Router>,
    pub queueing: Queueing,
    pub text: Text,
    pub recorder: Option<Arc<Recorder>>,
    pub(crate) pace: Pace,
    pub supervisor: Supervisor,
    /// It sends no key of its own.
    pub client: reqwest::Client,
    /// It sends `engine_key`.
    pub(crate) engine_client: reqwest::Client,
    pub engine_key: Option<HeaderValue>,
    pub tls: ClientConfig,
    pub(crate) relisting: Relisting,
    pub incidents: Arc<Incidents>,
    pub hashing: Mutex<HashingTotals>,
    pub(crate) workers: DashMap<String, Arc<Worker>>,
    /// Held from the checks of a change to the workers until it is made. No request takes it.
    pub(crate) changing: Mutex<()>,
    pub(crate) generation: Arc<AtomicU64>,
    pub(crate) rosters: Rosters,
    /// With a store, unless they are not to be shared.
    pub(crate) registrations: Option<Arc<Registrations>>,
    pub(crate) runtimes: Runtimes,
    pub server_runtimes: Mutex<Vec<Handle>>,
    pub readiness: Readiness,
    pub dependencies: Dependencies,
    pub history: Mutex<History>,
}

#[derive(Debug, Error)]
pub enum DispatchError {
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Route(#[from] RouteError),
    /// Only for a request that may wait, which [`Registry::in_turn`] then sees to.
    #[error("the request is queued")]
    Queued(WaiterId, Reason),
}

impl DispatchError {
    /// Whether it is the queue's decision, which no other choice of workers should get around.
    pub fn is_of_queue(&self) -> bool {
        matches!(self, Self::Queued(..) | Self::Route(RouteError::QueueFull | RouteError::QueueTimeout))
    }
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
    /// `read` holds up changes to the workers, so it should be brief.
    #[inline]
    pub fn score<T>(
        &self,
        model: &str,
        prompt: Prompt,
        read: impl FnOnce(Scores) -> T,
    ) -> Result<T, ModelError> {
        self.fleet.score(model, prompt, |scores| {
            self.recorder.iter().for_each(|recorder| recorder.query(&scores, None));
            read(scores)
        })
    }

    /// Scores a prompt, and checks, pairs and books its workers.
    pub fn dispatch(
        self: &Arc<Self>,
        model: &str,
        prompt: Prompt,
        demand: Demand,
    ) -> Result<Ticket, DispatchError> {
        let name = demand.name.unwrap_or(model);
        let demand = Demand { name: Some(name), ..demand };
        let mut tried = self
            .quote_each_base(name, prompt, demand)
            .into_iter()
            .map(|base| self.book(&base, prompt, demand));
        let decided = tried.find(|booked| booked.as_ref().err().is_none_or(DispatchError::is_of_queue));
        decided.unwrap_or_else(|| self.book(model, prompt, demand))
    }

    /// While a name is rolled out, the workers of several base models go by it. Gives those models, the best first.
    fn quote_each_base(&self, name: &str, prompt: Prompt, demand: Demand) -> Vec<String> {
        let mut bases = if self.fleet.has_several_models() { self.fleet.bases_of(name) } else { Vec::new() };
        bases.retain(|&(_, is_adapter)| !is_adapter || prompt.adapter == Some(name));
        if bases.len() < 2 {
            return Vec::new();
        }
        fastrand::shuffle(&mut bases);
        let quote = |(base, _): (String, bool)| {
            let rating = self.fleet.score(&base, prompt, |it| self.router.quote(&it, demand, Instant::now()));
            Some((rating.ok()??, base))
        };
        let mut quoted: Vec<_> = bases.into_iter().filter_map(quote).collect();
        quoted.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        quoted.into_iter().map(|(_, base)| base).collect()
    }

    fn book(self: &Arc<Self>, model: &str, prompt: Prompt, demand: Demand) -> Result<Ticket, DispatchError> {
        let Plan { answers, prefill } = self.fleet.score(model, prompt, |scores| {
            let plan = match self.router.submit(&scores, demand, Instant::now()) {
                Ok(Submitted::Queued(id, reason)) => return Err(DispatchError::Queued(id, reason)),
                Ok(Submitted::Booked(plan)) => Ok(plan),
                Err(error) => Err(error.into()),
            };
            if let Some(recorder) = &self.recorder
                && matches!(demand.purpose, Purpose::Serve | Purpose::ServeBatch)
            {
                match &plan {
                    Ok(plan) => recorder.query(&scores, Some(booking(plan, demand))),
                    Err(_) => recorder.refusal(&scores),
                }
            }
            plan
        })??;
        let mut answers = Leg::new(self, answers);
        let prefill = prefill.map(|it| Leg::new(self, it));
        answers.prefilled_by = prefill.as_ref().map(|it| (it.worker().into(), it.predicted_hit()));
        answers.knowledge = prefill.as_ref().unwrap_or(&answers).knowledge;
        Ok(Ticket { answers, prefill, waited: None })
    }

    /// Adds or replaces a worker. It keeps its blocks if its streams stay the same.
    pub fn register(
        self: &Arc<Self>,
        name: &str,
        origin: Origin,
        spec: WorkerSpec,
    ) -> Result<Arc<Worker>, Refusal> {
        let _turn = self.changing.lock();
        let worker = self.register_in_turn(name, origin, spec.clone())?;
        if let Some(all) = self.registrations.as_ref().filter(|_| origin == Origin::Api) {
            all.note_registration(name, &spec, &self.dependencies);
        }
        Ok(worker)
    }

    /// The worker that a saved one's streams belong to. What was registered since has precedence,
    /// and a worker that has left the configuration stays gone.
    pub(crate) fn revive(
        self: &Arc<Self>,
        name: &str,
        origin: Origin,
        spec: WorkerSpec,
    ) -> Option<Arc<Worker>> {
        let _turn = self.changing.lock();
        match self.get(name) {
            Some(worker) => Some(worker).filter(|worker| worker.view().spec.follows_like(&spec)),
            None if origin == Origin::Api => {
                self.registrations.iter().for_each(|all| all.note_restored(name, &spec));
                self.register_in_turn(name, origin, spec).ok()
            }
            None => None,
        }
    }

    /// Call it while `changing` is held.
    pub(crate) fn register_in_turn(
        self: &Arc<Self>,
        name: &str,
        origin: Origin,
        spec: WorkerSpec,
    ) -> Result<Arc<Worker>, Refusal> {
        spec.check(name)?;
        match self.get(name) {
            Some(worker) if worker.amend(origin, &spec) => return Ok(self.insert(worker)),
            Some(replaced) => replaced.close(),
            None if self.workers.len() >= MAX_WORKERS => return Err(Refusal::Full),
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
        let (registry, followed) = (self.clone(), worker.clone());
        let task = self.runtimes.control.spawn(async move {
            registry.readiness.restored().await;
            tokio::join!(follow(&followed, &registry), probe(&followed, &registry))
        });
        worker.own_task(task.abort_handle());
        info!(worker = name, model = spec.model, "registered");
        Ok(self.insert(worker))
    }

    fn insert(&self, worker: Arc<Worker>) -> Arc<Worker> {
        self.workers.insert(worker.name.clone(), worker.clone());
        self.generation.fetch_add(1, Ordering::Release);
        worker
    }

    /// The worker that an engine which dials in belongs to.
    pub(crate) fn admit(&self, name: &str, takes_strangers: bool) -> Result<Arc<Worker>, Refusal> {
        let _turn = self.changing.lock();
        // Older releases of llm-d leave the port out of the topic.
        let with_port = || {
            let all = self
                .workers
                .iter()
                .filter(|it| it.key().strip_prefix(name).is_some_and(|it| it.starts_with(':')));
            all.map(|it| it.clone()).min_by_key(|it| it.name.clone()).filter(|it| it.view().spec.dials_in)
        };
        match self.get(name).or_else(with_port) {
            Some(worker) if worker.origin() == Origin::DialIn || worker.view().spec.dials_in => Ok(worker),
            Some(_) => Err(Refusal::NameTaken),
            None if !takes_strangers => Err(Refusal::NoPod),
            None if self.workers.len() >= MAX_WORKERS => Err(Refusal::Full),
            None => Ok(self.insert(Worker::new(name, Origin::DialIn, WorkerSpec::default(), self).into())),
        }
    }

    /// Returns whether there was such a worker, and it met the condition.
    pub(crate) fn remove_if(&self, name: &str, condition: impl FnOnce(&Worker) -> bool) -> bool {
        let _turn = self.changing.lock();
        let is_removed = self.remove_in_turn(name, condition);
        self.registrations.iter().filter(|_| is_removed).for_each(|all| all.note_removal(name, false));
        is_removed
    }

    /// For a call to the API. Returns whether there was such a worker.
    pub fn remove(&self, name: &str) -> bool {
        let _turn = self.changing.lock();
        self.registrations.iter().for_each(|all| all.note_removal(name, true));
        self.remove_in_turn(name, |_| true)
    }

    /// Call it while `changing` is held.
    pub(crate) fn remove_in_turn(&self, name: &str, condition: impl FnOnce(&Worker) -> bool) -> bool {
        let Some((_, worker)) = self.workers.remove_if(name, |_, worker| condition(worker)) else {
            return false;
        };
        self.generation.fetch_add(1, Ordering::Release);
        worker.close();
        info!(worker = name, "removed");
        true
    }

    /// It changes after each change to a registration, and to what is known of a worker.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn get(&self, name: &str) -> Option<Arc<Worker>> {
        self.workers.get(name).map(|it| it.clone())
    }

    /// In the order of their names.
    pub fn workers(&self) -> Vec<Arc<Worker>> {
        let mut all: Vec<_> = self.workers.iter().map(|it| it.clone()).collect();
        all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn tasks(&self) -> usize {
        self.server_tasks() + tasks_of(self.runtimes.ingest.iter().chain([&self.runtimes.control]))
    }

    /// Each client's connection is one, and so is each request over HTTP/2.
    pub(crate) fn server_tasks(&self) -> usize {
        tasks_of(self.server_runtimes.lock().iter())
    }
}

/// A capture follows the worker that computes the prompt.
fn booking(plan: &Plan, demand: Demand) -> Booking {
    let computes = plan.prefill.as_ref().unwrap_or(&plan.answers);
    let routed = Routed {
        stream: computes.stream.id(),
        lease: computes.lease.number(),
        is_paired: plan.prefill.is_some(),
        queue_timeout_seconds: demand.wait.map(|it| it.timeout.as_secs_f64()),
    };
    Booking {
        routed,
        booked: computes.booked,
        waited: computes.waited,
        is_streamed: !demand.hides_first_token,
    }
}

fn tasks_of<'a>(runtimes: impl Iterator<Item = &'a Handle>) -> usize {
    runtimes.map(|it| it.metrics().num_alive_tasks()).sum()
}
