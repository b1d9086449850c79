//! What the `model` of a request stands for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kvatlas_engines::{EngineApi, ModelList, Quirks};
use kvatlas_route::Contact;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use reqwest::header::HeaderMap;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::registry::Registry;
use crate::worker::Worker;

/// The workers are asked for their lists at most so often, and a large fleet less often.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_PER_WORKER: Duration = Duration::from_millis(20);
/// A list that only a client's key can read is read again by a request for an adapter that comes later than this.
const FRESHNESS: Duration = Duration::from_secs(60);
const LISTS_AT_ONCE: usize = 32;
/// So that one client with a wrong key cannot keep the lists hidden.
const MAX_KEYS_IN_A_ROUND: usize = 4;
/// For a request that waits for the lists.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_SOUGHT_NAMES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Named {
    pub base: String,
    /// The name is not one of the base model's own.
    pub is_adapter: bool,
    /// The adapter, if the name is read as SGLang's `BASE:ADAPTER`.
    pub after_colon: Option<String>,
}

impl From<String> for Named {
    fn from(base: String) -> Self {
        Self { base, ..Self::default() }
    }
}

pub(crate) struct Relisting {
    /// The credentials for the next round. `None` while no task makes rounds.
    wanted: Mutex<Option<Vec<HeaderMap>>>,
    /// When the last finished round began.
    last: watch::Sender<Option<Instant>>,
    /// The hashes of names that requests have waited for before.
    sought: Cache<u64, ()>,
}

impl Default for Relisting {
    fn default() -> Self {
        Self { wanted: Mutex::default(), last: Default::default(), sought: Cache::new(MAX_SOUGHT_NAMES) }
    }
}

impl Registry {
    /// Also presumes what an unknown name most likely is, and leaves it to the engine to judge.
    fn resolve(&self, name: &str) -> Option<Named> {
        let adapter_of = |base, colon: Option<usize>| {
            let after_colon = colon.map(|at| name[at + 1..].trim().to_owned()).filter(|it| !it.is_empty());
            Named { base, is_adapter: true, after_colon }
        };
        match self.fleet.bases_of(name).into_iter().next() {
            Some((base, false)) => Some(base.into()),
            Some((base, true)) => Some(adapter_of(base, name.find(':'))),
            None => match self.base_before_colon(name) {
                Some((base, colon)) => Some(adapter_of(base, Some(colon))),
                None => Some(adapter_of(self.presumed_base_of(name)?, name.find(':'))),
            },
        }
    }

    /// With the place of that colon. A base model's own name may have colons too.
    fn base_before_colon(&self, name: &str) -> Option<(String, usize)> {
        let with_base = |(at, _)| Some((self.fleet.base_model(&name[..at]).ok()?, at));
        let reads_it =
            |base: &str| self.engines_of(base).into_iter().any(|it| Quirks::of(it).reads_adapter_after_colon);
        name.rmatch_indices(':').find_map(with_base).filter(|(base, _)| reads_it(base))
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
        let named = self.resolve(name);
        if named.as_ref().is_some_and(|it| it.base == name) {
            return named;
        }
        let is_listed = named.as_ref().is_some_and(|Named { base, after_colon, .. }| {
            [name].into_iter().chain(after_colon.as_deref()).any(|name| self.router.is_listed(base, name))
        });
        let asked = Instant::now();
        if !is_listed || self.relisting.last.borrow().is_none_or(|at| at + FRESHNESS < asked) {
            self.relist(credentials());
        }
        // Some engines answer under any name, and those requests must not wait each time.
        let hash = xxhash_rust::xxh3::xxh3_64(name.as_bytes());
        if is_listed || (named.is_some() && self.relisting.sought.get(&hash).is_some()) {
            return named;
        }
        let mut rounds = self.relisting.last.subscribe();
        Box::pin(timeout(PATIENCE, rounds.wait_for(|&began| began >= Some(asked))))
            .await
            .map(drop)
            .unwrap_or_default();
        self.relisting.sought.insert(hash, ());
        self.resolve(name)
    }

    /// Returns at once.
    pub fn relist(self: &Arc<Self>, credentials: HeaderMap) {
        let credentials = if self.engine_key.is_some() { HeaderMap::new() } else { credentials };
        let mut wanted = self.relisting.wanted.lock();
        let keys = wanted.get_or_insert_with(|| {
            self.runtimes.control.spawn(self.clone().read_lists_while_wanted());
            Vec::new()
        });
        if keys.len() < MAX_KEYS_IN_A_ROUND && !keys.contains(&credentials) {
            keys.push(credentials);
        }
    }

    async fn read_lists_while_wanted(self: Arc<Self>) {
        let take_wanted = || {
            let mut wanted = self.relisting.wanted.lock();
            wanted.take_if(|keys| keys.is_empty());
            wanted.as_mut().map(std::mem::take)
        };
        while let Some(keys) = take_wanted() {
            let began = Instant::now();
            let workers = self.workers().into_iter().filter(|it| it.contact() == Contact::Answering);
            stream::iter(workers).for_each_concurrent(LISTS_AT_ONCE, |it| self.read_list(it, &keys)).await;
            self.relisting.last.send_replace(Some(began));
            sleep(LEAST_PAUSE.max(PAUSE_PER_WORKER * self.workers.len() as u32)).await;
        }
    }

    async fn read_list(&self, worker: Arc<Worker>, keys: &[HeaderMap]) {
        let Some(url) = &worker.view().spec.url else { return };
        for key in keys {
            match ModelList::ask_as(EngineApi { url, client: &self.engine_client }, key.clone()).await {
                Ok(Some(list)) => return worker.note_listing(list.listing()),
                Err(error) if error.status.is_some_and(|it| it.is_client_error()) => {}
                _ => return,
            }
        }
    }
}
