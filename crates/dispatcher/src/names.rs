//! What the `model` of a request stands for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kvatlas_engines::{EngineApi, ModelList, Quirks};
use kvatlas_route::Contact;
use quick_cache::sync::Cache;
use reqwest::header::HeaderMap;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::registry::Registry;
use crate::worker::Worker;

/// The workers are asked for their lists at most so often, and a large fleet less often.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_PER_WORKER: Duration = Duration::from_millis(20);
const LISTS_AT_ONCE: usize = 32;
/// For a request that waits for the lists.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_SOUGHT_NAMES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Named {
    pub base: String,
    /// The name is not one of the base model's own.
    pub is_adapter: bool,
}

impl From<String> for Named {
    fn from(base: String) -> Self {
        Self { base, is_adapter: false }
    }
}

pub(crate) struct Relisting {
    /// When the lists were last read. It is held while they are.
    last: Arc<Mutex<Option<Instant>>>,
    /// The hashes of names that requests have waited for before.
    sought: Cache<u64, ()>,
}

impl Default for Relisting {
    fn default() -> Self {
        Self { last: Arc::default(), sought: Cache::new(MAX_SOUGHT_NAMES) }
    }
}

impl Registry {
    /// Also presumes what an unknown name most likely is, and leaves it to the engine to judge.
    fn resolve(&self, name: &str) -> Option<Named> {
        let adapter_of = |base| Named { base, is_adapter: true };
        let known = self.fleet.bases_of(name).into_iter().next();
        let known = known.map(|(base, is_adapter)| Named { base, is_adapter });
        known.or_else(|| self.base_before_colon(name).or_else(|| self.presumed_base_of(name)).map(adapter_of))
    }

    /// SGLang's `BASE:ADAPTER`.
    fn base_before_colon(&self, name: &str) -> Option<String> {
        let base = self.fleet.base_model(name.split_once(':')?.0).ok()?;
        self.engines_of(&base).into_iter().any(|it| Quirks::of(it).reads_adapter_after_colon).then_some(base)
    }

    pub fn only_model(&self) -> Option<String> {
        <[_; 1]>::try_from(self.fleet.models()).ok().map(|[model]| model)
    }

    /// The fleet's only model, if an unknown name may be an adapter of it that was loaded a moment ago.
    /// It must not be another model's, since some engines answer under any name.
    fn presumed_base_of(&self, name: &str) -> Option<String> {
        let may_be_other = || {
            self.readiness.start_obstacle().is_some()
                || self.fleet.has_lost(name)
                || self.workers.iter().any(|worker| worker.identity_and_ranks().1 == 0)
        };
        self.only_model().filter(|_| !may_be_other())
    }

    /// Has the workers' lists read again if none of them has this name, which may have been loaded a moment ago.
    /// An engine with an API key is asked with the client's `credentials`.
    pub async fn look_for(
        self: &Arc<Self>,
        name: &str,
        credentials: impl FnOnce() -> HeaderMap,
    ) -> Option<Named> {
        let adapter = name.split_once(':').map(|(_, adapter)| adapter);
        let has_it = |Named { base, .. }: &Named| {
            base == name || [name].into_iter().chain(adapter).any(|name| self.router.is_listed(base, name))
        };
        let named = self.resolve(name);
        if named.as_ref().is_some_and(has_it) {
            return named;
        }
        self.relist(credentials());
        // Some engines answer under any name, and those requests must not wait each time.
        let hash = xxhash_rust::xxh3::xxh3_64(name.as_bytes());
        if named.is_some() && self.relisting.sought.get(&hash).is_some() {
            return named;
        }
        Box::pin(timeout(PATIENCE, self.relisting.last.lock())).await.map(drop).unwrap_or_default();
        self.relisting.sought.insert(hash, ());
        self.resolve(name)
    }

    /// Returns at once.
    pub fn relist(self: &Arc<Self>, credentials: HeaderMap) {
        let pause = LEAST_PAUSE.max(PAUSE_PER_WORKER * self.workers.len() as u32);
        let turn = self.relisting.last.clone().try_lock_owned().ok();
        let Some(mut last) = turn.filter(|last| last.is_none_or(|at| at.elapsed() >= pause)) else { return };
        let registry = self.clone();
        self.runtimes.control.spawn(async move {
            let workers = registry.workers().into_iter().filter(|it| it.contact() == Contact::Answering);
            let ask = |worker| registry.read_list(worker, &credentials);
            stream::iter(workers).for_each_concurrent(LISTS_AT_ONCE, ask).await;
            *last = Some(Instant::now());
        });
    }

    async fn read_list(&self, worker: Arc<Worker>, credentials: &HeaderMap) {
        let Some(url) = &worker.view().spec.url else { return };
        let api = EngineApi { url, client: &self.engine_client };
        let credentials = if self.engine_key.is_some() { HeaderMap::new() } else { credentials.clone() };
        if let Ok(Some(list)) = ModelList::ask_as(api, credentials).await {
            worker.note_listing(list.listing());
        }
    }
}
