//! Having a worker tokenize a request, without loading it much.

use std::sync::Arc;
use std::time::Duration;

use kvatlas_engines::tokenization::{EngineIds, Failure, render_path};
use kvatlas_engines::{EngineApi, HttpUrl, Identity};
use kvatlas_prompt::{Media, Model, Request};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::Source;
use crate::registry::Registry;
use crate::worker::Worker;

const COMPARED_WORKERS: usize = 32;
/// For each worker.
const MOST_AT_ONCE: usize = 2;
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(5);
const PAUSE_AFTER_NO_ROUTE: Duration = Duration::from_secs(300);
/// A request that has waited for its turn may leave a worker too little time to be blamed.
const LEAST_FAIR_TIME: Duration = Duration::from_millis(250);
/// A longer request may be slow, or have a long answer, through no fault of the worker's.
const MOST_FAIR_BYTES: usize = 1 << 20;

/// How much one worker may be asked.
#[derive(Debug)]
pub(crate) struct Allowance {
    turns: Arc<Semaphore>,
    /// The paths at which it is not to be asked, and until when.
    pauses: Mutex<Vec<(&'static str, Instant)>>,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { turns: Semaphore::new(MOST_AT_ONCE).into(), pauses: Mutex::default() }
    }
}

impl Allowance {
    fn is_open(&self, path: &str) -> bool {
        self.pauses.lock().iter().all(|&(other, until)| other != path || until <= Instant::now())
    }

    fn pause(&self, path: &'static str, time: Duration) {
        let mut pauses = self.pauses.lock();
        pauses.retain(|&(other, _)| other != path);
        pauses.push((path, Instant::now() + time));
    }
}

/// A request whose ids are wanted.
pub(super) struct Inquiry {
    /// The base model.
    pub(super) model: String,
    pub(super) request: Request,
    pub(super) media: Media,
    pub(super) tokenizer: Option<Arc<Model>>,
    pub(super) trusts_tokenize_route: bool,
}

struct Candidate {
    worker: Arc<Worker>,
    url: HttpUrl,
    identity: Arc<Identity>,
}

impl Inquiry {
    /// `None` if no worker has told them by the deadline.
    pub(super) async fn ask(&self, registry: &Registry, deadline: Instant) -> Option<(EngineIds, Source)> {
        // The engine would fetch it.
        if self.media == Media::Remote {
            return None;
        }
        self.request.check().ok()?;
        let candidate = self.choose(registry)?;
        let allowance = &candidate.worker.allowance;
        let turn = timeout_at(deadline, allowance.turns.clone().acquire_owned()).await.ok()?.ok()?;
        let mut turn = Some(turn);
        let api = EngineApi { url: &candidate.url, client: &registry.engine_client };
        for (path, source) in self.open_routes(&candidate) {
            let time_left = || deadline.saturating_duration_since(Instant::now());
            let is_fair = self.request.members.body_bytes() <= MOST_FAIR_BYTES
                && time_left() >= LEAST_FAIR_TIME.min(registry.text.timeout / 2);
            let answer = if source == Source::Render {
                let name = candidate.identity.listed_models.first().unwrap_or(&self.model);
                api.render(path, (name, &self.request.members), time_left()).await
            } else {
                let (request, tokenizer) = (self.request.clone(), self.tokenizer.clone());
                // The turn goes with the work, which outlasts a client that leaves.
                let converting =
                    spawn_blocking(move || (request.for_tokenize_route(tokenizer.as_deref()), turn));
                let body;
                (body, turn) = timeout_at(deadline, converting).await.ok()?.ok()?;
                api.tokenize(path, &body.ok()?, time_left()).await
            };
            match answer {
                Ok(ids) => return Some((ids, source)),
                Err(Failure::NoRoute) => allowance.pause(path, PAUSE_AFTER_NO_ROUTE),
                Err(Failure::Unreadable) if is_fair => allowance.pause(path, PAUSE_AFTER_NO_ROUTE),
                Err(Failure::Unreadable | Failure::Refused) => {}
                Err(Failure::NoAnswer) if is_fair => {
                    self.open_routes(&candidate)
                        .for_each(|(path, _)| allowance.pause(path, PAUSE_AFTER_SILENCE));
                    break;
                }
                Err(Failure::NoAnswer) => break,
            }
        }
        None
    }

    /// The least asked of some of the model's workers that may be able to tell.
    fn choose(&self, registry: &Registry) -> Option<Candidate> {
        let roster = registry.roster_of(&self.model)?;
        let (before, after) = roster.workers.split_at(fastrand::usize(..=roster.workers.len()));
        let candidates = after.iter().chain(before).filter_map(|worker| {
            let worker = worker.upgrade()?;
            let (url, identity) = worker.answering()?;
            Some(Candidate { worker, url, identity })
        });
        candidates
            .filter(|it| self.open_routes(it).next().is_some())
            .take(COMPARED_WORKERS)
            .max_by_key(|it| (it.worker.allowance.turns.available_permits(), fastrand::u32(..)))
    }

    /// The better first.
    fn open_routes<'a>(&self, candidate: &'a Candidate) -> impl Iterator<Item = (&'static str, Source)> + 'a {
        let quirks = candidate.identity.quirks();
        let is_gpt_oss = |name: &String| name.to_lowercase().contains("gpt-oss");
        let uses_harmony = match &self.tokenizer {
            Some(tokenizer) => tokenizer.uses_harmony(&self.request),
            None => {
                self.request.route.text_field().is_none() && candidate.identity.root.iter().any(is_gpt_oss)
            }
        };
        // A tokenize route tells nothing of media, and ignores harmony.
        let is_plain = self.media == Media::None && self.trusts_tokenize_route && !uses_harmony;
        let render = render_path(self.request.route).filter(|_| quirks.may_render);
        let tokenize = quirks.tokenize_path.filter(|_| is_plain);
        [(render, Source::Render), (tokenize, Source::TokenizeRoute)]
            .into_iter()
            .filter_map(|(path, source)| Some((path?, source)))
            .filter(|(path, _)| candidate.worker.allowance.is_open(path))
    }
}
