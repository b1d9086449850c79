//! The engines, and what each must tell the rest of kvatlas.

use async_trait::async_trait;
use futures_util::future::join_all;
use kvatlas_fleet::Traits;
use kvatlas_route::Role;
use kvatlas_wire::Route;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::VariantArray;
use utoipa::ToSchema;

use crate::discovery::{DiscoveryError, Sources};
use crate::scope::ScopeFields;
use crate::transfer::Transfer;
use crate::{EngineApi, Identity, LoadRoute, RequestError, WorkerSpec, sglang, trtllm, vllm};

/// An inference server's make.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    Vllm,
    Sglang,
    Trtllm,
}

impl Engine {
    pub(crate) fn integration(self) -> &'static dyn Integration {
        match self {
            Self::Vllm => &vllm::Vllm,
            Self::Sglang => &sglang::Sglang,
            Self::Trtllm => &trtllm::Trtllm,
        }
    }

    /// That engine, or all if it is unknown.
    pub(crate) fn candidates(known: Option<Self>) -> impl Iterator<Item = &'static dyn Integration> {
        Self::VARIANTS
            .iter()
            .filter(move |&&it| known.is_none_or(|known| known == it))
            .map(|it| it.integration())
    }

    pub(crate) fn of_owner(name: &str) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|it| it.integration().quirks().owner == name)
    }
}

impl EngineApi<'_> {
    /// What to change, if the engine says that it caches no prefixes.
    pub async fn caching_fix(self) -> Option<&'static str> {
        let answers = join_all(Engine::candidates(None).map(|it| it.caching_fix(self))).await;
        answers.into_iter().flatten().flatten().next()
    }
}

/// The ways in which an engine differs that take no code.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// As it names itself in its list of models and in its metrics.
    pub owner: &'static str,
    /// Where it may tell its load, in the order to try.
    pub load_routes: &'static [LoadRoute],
    /// Its events can be polled over HTTP. Reading them drains them.
    pub is_polled: bool,
    /// It chooses among its ranks itself.
    pub(crate) chooses_rank: bool,
    /// As a decode worker it cannot compute a prompt itself.
    pub(crate) needs_prefill: bool,
    /// As a decode worker it can keep a turn for the next prefill to fetch.
    pub keeps_turns: bool,
    /// The routes whose streams can carry token ids.
    pub streams_ids: &'static [Route],
    /// A chunk with one id and some text ends at a whole character.
    pub single_ids_end_characters: bool,
    /// The field with which it leaves a stop string in the text, and so holds no text back.
    pub keep_stop_field: Option<&'static str>,
    /// One node of several may number its ranks from 0 in requests, whatever they are in its events.
    pub may_count_ranks_locally: bool,
    /// A `model` of `BASE:ADAPTER` names an adapter.
    pub reads_adapter_after_colon: bool,
    /// Its API key guards every inference route, and not only those below `/v1`.
    pub guards_every_route: bool,
    /// It keeps a cache for each `extra_key`.
    pub reads_extra_key: bool,
    /// A `priority` above 0 puts a request behind the others in its queue.
    pub lowest_priority_is_first: bool,
    /// It prepares chats for their template in SGLang's way, and not in vLLM's.
    pub renders_like_sglang: bool,
    /// Where it tells the ids of a text or a chat.
    pub tokenize_path: Option<&'static str>,
    /// Its routes may have a twin below `/render`, which tells the ids and the media of a whole request.
    pub may_render: bool,
}

impl Quirks {
    pub(crate) const UNKNOWN: Self = Self {
        owner: "",
        load_routes: &[LoadRoute::Loads, LoadRoute::Metrics],
        is_polled: false,
        chooses_rank: false,
        needs_prefill: false,
        keeps_turns: false,
        streams_ids: &[],
        single_ids_end_characters: false,
        keep_stop_field: None,
        may_count_ranks_locally: true,
        reads_adapter_after_colon: true,
        guards_every_route: false,
        reads_extra_key: true,
        lowest_priority_is_first: false,
        renders_like_sglang: false,
        tokenize_path: None,
        may_render: false,
    };

    pub fn of(engine: Option<Engine>) -> Self {
        engine.map_or(Self::UNKNOWN, |engine| engine.integration().quirks())
    }
}

/// What an engine can change without a restart.
pub struct LiveState {
    /// A name that changes with the base model's weights.
    pub weight_version: String,
    pub role: Option<Role>,
}

#[async_trait]
pub(crate) trait Integration: Sync {
    fn quirks(&self) -> Quirks;

    /// Each rank's event sockets. `None` if it lacks the route.
    async fn sources(&self, _: EngineApi<'_>) -> Result<Option<Sources>, DiscoveryError> {
        Ok(None)
    }

    /// Adds its traits, and its factors if it may be paired.
    async fn identify(
        &self,
        api: EngineApi<'_>,
        spec: &WorkerSpec,
        identity: &mut Identity,
    ) -> Result<(), RequestError>;

    /// What its version alone shows, for a worker that cannot be asked.
    fn declared_traits(&self, _version: &Value) -> Traits {
        Traits::default()
    }

    /// `None` if its load tells all that can change.
    async fn live_state(&self, _: EngineApi<'_>) -> Result<Option<LiveState>, RequestError> {
        Ok(None)
    }

    /// For when its load cannot be read.
    async fn is_asleep(&self, _: EngineApi<'_>) -> Result<bool, RequestError> {
        Ok(false)
    }

    /// An object with an id for each adapter, which changes when that is loaded again.
    async fn adapter_ids(&self, _: EngineApi<'_>) -> Result<Value, RequestError> {
        Ok(Value::Null)
    }

    /// What to change, if it says that it caches no prefixes.
    async fn caching_fix(&self, _: EngineApi<'_>) -> Result<Option<&'static str>, RequestError> {
        Ok(None)
    }

    fn adapter_of(&self, request: &ScopeFields) -> Option<String>;

    /// Whether the request reads no cache, or runs on other ids than its prompt's.
    fn is_uncached(&self, request: &ScopeFields) -> bool;

    fn transfer(&self) -> &'static dyn Transfer;
}
