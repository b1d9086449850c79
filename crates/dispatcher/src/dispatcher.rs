//! What a program that embeds kvatlas calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_engines::WorkerSpec;
use kvatlas_fleet::{ModelError, Prompt, Scores, State, Stream};
use kvatlas_route::{Demand, FlowKey, Profile};
use kvatlas_wire::{Members, Route};

use crate::config::MAX_TIME;
use crate::lifecycle::Running;
use crate::registry::{DispatchError, Registry};
use crate::text::Tokenized;
use crate::trace::Parent;
use crate::worker::Origin;
use crate::{Config, StartError, Ticket};

const SETTLING_INTERVAL: Duration = Duration::from_millis(50);

/// Follows workers' caches, and scores and routes prompts by them. Share it by reference or in an `Arc`.
#[derive(derive_more::Debug)]
pub struct Dispatcher(#[debug(skip)] Running);

/// A prompt, and all else that decides its hit.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Request<'a> {
    /// A base model, or one of its adapters.
    pub model: &'a str,
    /// The ids that the engine will see, after any chat template.
    pub token_ids: &'a [u32],
    /// An adapter of the base model.
    pub lora_name: Option<&'a str>,
    /// As in the request to the engine.
    pub cache_salt: Option<&'a str>,
    /// The names of the workers that may have it. By default all may.
    pub workers: Option<&'a [&'a str]>,
    /// How long it may be held in the queue. By default it is routed at once.
    pub wait: Duration,
    /// Its class in the queue. The higher goes first.
    pub priority: i32,
    /// The tenants of one class have equal shares.
    pub tenant: &'a str,
    /// Whether [`Ticket::first_token`] will be called as soon as the prefill is over. By default it will.
    pub is_streamed: bool,
    /// Where the ids came from a text: its media, and what lets it be routed where they fall short.
    #[doc(hidden)]
    pub text: Option<&'a Tokenized>,
}

impl<'a> Request<'a> {
    /// A request without an adapter or a salt, for any of the model's workers.
    pub fn new(model: &'a str, token_ids: &'a [u32]) -> Self {
        Self {
            model,
            token_ids,
            lora_name: None,
            cache_salt: None,
            workers: None,
            wait: Duration::ZERO,
            priority: 0,
            tenant: "",
            is_streamed: true,
            text: None,
        }
    }

    fn prompt(&self) -> Prompt<'a> {
        Prompt::new(self.token_ids, self.lora_name, self.cache_salt, self.text.map_or(&[], |it| &it.media))
    }

    fn admits(&self, stream: &Stream) -> bool {
        self.workers.is_none_or(|workers| workers.contains(&stream.worker()))
    }
}

/// How much of a prompt one rank of one worker has cached.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Score {
    /// Its name.
    pub worker: String,
    /// Its data-parallel rank.
    pub rank: u32,
    /// What the engine would report, or a lower bound if the state is [`State::Partial`].
    pub cached_tokens: usize,
    /// The same, or more where a longer hit is probable but cannot be promised.
    pub likely_tokens: usize,
    /// How far its events can be trusted.
    pub state: State,
}

/// Why a call has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No worker serves this model, or none has told so yet.
    #[error("no known worker serves the model {0:?}")]
    UnknownModel(String),
    /// The request or the registration cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// No worker, or no pair of workers, can take the request now.
    #[error("{0}")]
    Unavailable(String),
    /// The queue is full, or no worker could take the request while it might wait.
    #[error("{0}")]
    Overloaded(String),
}

impl From<ModelError> for Error {
    fn from(error: ModelError) -> Self {
        match error {
            ModelError::Unknown(model) => Self::UnknownModel(model),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

impl Dispatcher {
    /// Returns once any snapshot has been restored. Workers are reached in the background, and need not be up yet.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let running = Running::start(config).await?;
        running.registry.readiness.restored().await;
        Ok(Self(running))
    }

    /// Adds a worker, or replaces the one of that name. It keeps its blocks if its streams stay the same.
    pub fn register(&self, name: &str, worker: WorkerSpec) -> Result<(), Error> {
        let registered = self.0.registry.register(name, Origin::Api, worker);
        registered.map(drop).map_err(|refusal| Error::Invalid(refusal.to_string()))
    }

    /// Forgets a worker, and returns whether there was one of that name.
    pub fn remove(&self, name: &str) -> bool {
        self.0.registry.remove(name)
    }

    /// The ids of a chat completion request, which is given as its JSON, as far as they can be known.
    /// That is none if the tokenizer is not ready in time, and then routing goes by load.
    pub async fn tokenize_chat(&self, model: &str, json: Vec<u8>) -> Result<Vec<u32>, Error> {
        let base = self.0.registry.fleet.base_model(model)?;
        let members = Members::parse(json).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(self.0.registry.tokenize(&base, Route::Chat, members, None).await.ids)
    }

    /// Returns once every worker has answered and its events have caught up, or it has failed to answer. That can take as
    /// long as a connection takes to time out, so give it a deadline. It needs a Tokio runtime with timers.
    pub async fn settled(&self) {
        let mut before = None;
        loop {
            let workers = self.0.registry.workers();
            let streams = workers.iter().flat_map(|it| it.streams());
            // A replay shows only in the batches that it brings. Those that keep coming are live ones.
            let replayed: u64 = streams.map(|it| it.report().counters.replayed_batches).sum();
            let now = workers.iter().all(|it| it.view().is_settled()).then_some(replayed);
            if now.is_some() && std::mem::replace(&mut before, now) == now {
                return;
            }
            tokio::time::sleep(SETTLING_INTERVAL).await;
        }
    }

    #[doc(hidden)]
    pub fn registry(&self) -> &Arc<Registry> {
        &self.0.registry
    }

    /// The workers that have some of the prompt, the best first.
    pub fn score(&self, request: Request) -> Result<Vec<Score>, Error> {
        let own = |scores: Scores| {
            let mut all = Vec::<Score>::new();
            let rows =
                scores.rows.iter().map(|row| (row, true)).chain(scores.likely.iter().map(|row| (row, false)));
            for (row, is_sure) in rows.filter(|(row, _)| request.admits(row.stream)) {
                let worker = row.stream.worker();
                let likely_tokens = row.hit.total();
                let is_same = |it: &&mut Score| (&*it.worker, it.rank) == (worker, row.rank);
                match (!is_sure).then(|| all.iter_mut().find(is_same)).flatten() {
                    Some(sure) => sure.likely_tokens = likely_tokens,
                    None => all.push(Score {
                        worker: worker.into(),
                        rank: row.rank,
                        cached_tokens: if is_sure { likely_tokens } else { 0 },
                        likely_tokens,
                        state: row.state,
                    }),
                }
            }
            all
        };
        Ok(self.0.registry.score(request.model, request.prompt(), own)?)
    }

    /// Chooses the worker that is to answer, and one that prefills for it if the model's workers have roles.
    /// The request counts as their load until the ticket is dropped.
    pub async fn dispatch(&self, request: Request<'_>) -> Result<Ticket, Error> {
        let admits = |stream: &Stream, _: &Profile| request.admits(stream);
        let flow = FlowKey { priority: request.priority, tenant: request.tenant.into() };
        let registry = &self.0.registry;
        let dispatch = |wait| {
            let hides_first_token = !request.is_streamed;
            let demand = Demand {
                admits: Some(&admits),
                flow: Some(&flow),
                wait,
                hides_first_token,
                unscored_tokens: request.text.map_or(0, |it| it.unscored_tokens),
                content: request.text.and_then(|it| it.content.as_ref()),
                doubts_ids: request.text.is_some_and(|it| it.is_doubted),
                ..Demand::default()
            };
            registry.dispatch(request.model, request.prompt(), demand)
        };
        let booked =
            registry.in_turn(Some(request.wait.min(MAX_TIME)), 0, &Parent::default(), dispatch).await;
        booked.map_err(|error| match error {
            DispatchError::Model(error) => error.into(),
            _ if error.is_of_queue() => Error::Overloaded(error.to_string()),
            _ => Error::Unavailable(error.to_string()),
        })
    }

    /// Saves a last snapshot, and says whether any capture is whole. Dropping the dispatcher stops it without those.
    pub async fn stop(self) -> io::Result<()> {
        self.0.stop().await
    }
}
