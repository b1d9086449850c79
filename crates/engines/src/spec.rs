//! What a user says about a worker.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use kvatlas_events::MAX_RANKS;
use kvatlas_fleet::{HashHints, StreamOptions};
use kvatlas_hash::{Algorithm, KeyStyle};
use kvatlas_route::{FACTORS, Role};
use kvatlas_stream::{Endpoint, Source};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};
use thiserror::Error;
use utoipa::ToSchema;

use crate::trtllm::transceiver::TransceiverConfig;
use crate::{Engine, HttpUrl};

const MAX_NAME_BYTES: usize = 253;
const MAX_MODEL_BYTES: usize = 1024;

/// A worker's registration. Either `url` or `events` is needed. What is given has precedence over what the
/// engine reports, except that pairing goes by the engine's own version and transceiver runtime.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct WorkerSpec {
    /// The base model, as requests name it.
    pub model: Option<String>,
    /// The engine's HTTP address.
    #[schema(value_type = Option<String>, example = "http://vllm-0:8000")]
    pub url: Option<HttpUrl>,
    /// The event socket of rank 0.
    #[schema(value_type = Option<String>, example = "tcp://vllm-0:5557")]
    pub events: Option<Endpoint>,
    /// The replay socket of rank 0.
    #[schema(value_type = Option<String>)]
    pub replay: Option<Endpoint>,
    /// How many data-parallel ranks publish, each one port above the last. Goes with `events`.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub ranks: Option<NonZeroU32>,
    /// Whether hits need sliding-window or Mamba state that the engine drops with no event. It is learned from `url`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loses_state: Option<bool>,
    /// Whether a vLLM before 0.35 has an EAGLE or MTP drafter, which costs the last block of a hit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub has_drafter: Option<bool>,
    /// Count a block once however often it is stored.
    #[serde(default)]
    pub ignore_repeated_stores: bool,
    /// The unit in which offload tiers load, where their events hide it.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub offload_chunk_tokens: Option<NonZeroU32>,
    /// Discovery asks only this engine's routes.
    #[serde(default, deserialize_with = "in_any_case")]
    pub engine: Option<Engine>,
    #[serde(default, deserialize_with = "in_any_case")]
    pub role: Option<Role>,
    /// Factors that prefill and decode must agree on, in place of those that the engine reports.
    pub compat: Option<BTreeMap<String, String>>,
    /// TensorRT-LLM's, which no route tells.
    pub transceiver: Option<TransceiverConfig>,
    /// Such as `0.32.0`. It says how vLLM hashes extra keys, which otherwise is learned.
    pub engine_version: Option<String>,
    /// As in `--prefix-caching-hash-algo`, or `sglang_sha256`. No other is tried.
    pub hash_algorithm: Option<String>,
    /// The engine's `PYTHONHASHSEED`.
    pub hash_seed: Option<String>,
    /// The path of each adapter, by its name.
    pub lora_paths: Option<BTreeMap<String, String>>,
    /// Its events come through `--events-listen`, under its name. Goes with `url`.
    #[serde(default)]
    pub dials_in: bool,
    /// It is followed and scored, but no request is routed to it.
    #[serde(default)]
    pub cordoned: bool,
    /// What `POST /register` was told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(read_only, value_type = Option<Object>)]
    #[doc(hidden)]
    pub dynamo: Option<DynamoRank>,
    /// For an engine that does not tell its sockets.
    #[serde(skip)]
    #[doc(hidden)]
    pub usual_source: Option<Source>,
    /// Its `decode` role is a label that its stack also gives to workers for which nothing prefills.
    #[serde(skip)]
    #[doc(hidden)]
    pub serves_alone: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DynamoRank {
    pub instance_id: u64,
    pub dp_rank: u32,
    pub routing_group: String,
    pub block_size: u32,
}

#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum SpecError {
    #[error("a worker's name must have 1 to {MAX_NAME_BYTES} bytes and no control character")]
    Name,
    #[error("`model` must have 1 to {MAX_MODEL_BYTES} bytes and no control character")]
    Model,
    #[error("a worker needs `url`, or `events` and `model`")]
    NoAddress,
    #[error("`model` is needed when there is no `url` to learn it from")]
    NoModel,
    #[error("a worker with `dials_in` has no `events`")]
    DialsIn,
    #[error("`dynamo` is set only by POST /register")]
    Dynamo,
    #[error("`{0}` needs `events`")]
    NeedsEvents(&'static str),
    #[error("`{field}` is {endpoint}, which cannot be dialled; give the engine's host and its real port")]
    Undiallable { field: &'static str, endpoint: Endpoint },
    #[error("`ranks` must be at most {MAX_RANKS}, and the last rank's port at most 65535")]
    Ranks,
    #[error("`events` and `replay` overlap at {0}; each rank takes the next port of both")]
    Overlap(Endpoint),
    #[error("`hash_algorithm`: {0}, and builtin")]
    HashAlgorithm(String),
    #[error("`compat` has no factor {0:?}; there are {all}", all = FACTORS.join(", "))]
    Factor(String),
}

#[doc(hidden)]
impl WorkerSpec {
    /// For one that a user wrote.
    pub fn check_as_written(&self, name: &str) -> Result<(), SpecError> {
        if self.dynamo.is_some() { Err(SpecError::Dynamo) } else { self.check(name) }
    }

    /// Checks that a worker of this name could be followed.
    pub fn check(&self, name: &str) -> Result<(), SpecError> {
        check_name(name)?;
        self.model.as_deref().map_or(Ok(()), check_model)?;
        if let Some(Err(unknown)) = self
            .hash_algorithm
            .as_ref()
            .filter(|&name| !name.eq_ignore_ascii_case("builtin"))
            .map(|name| name.parse::<Algorithm>())
        {
            return Err(SpecError::HashAlgorithm(unknown.to_string()));
        }
        if let Some((name, _)) =
            self.compat.iter().flatten().find(|(name, _)| !FACTORS.contains(&name.as_str()))
        {
            return Err(SpecError::Factor(name.clone()));
        }
        for (field, endpoint) in [("events", &self.events), ("replay", &self.replay)] {
            let is_bound_only =
                |at: &Endpoint| at.is_wildcard() || matches!(at, Endpoint::Tcp { port: 0, .. });
            if let Some(endpoint) = endpoint.clone().filter(is_bound_only) {
                return Err(SpecError::Undiallable { field, endpoint });
            }
        }
        match self {
            Self { url: None, events: None, .. } => Err(SpecError::NoAddress),
            Self { url: None, model: None, .. } => Err(SpecError::NoModel),
            Self { events: Some(_), dials_in: true, .. } => Err(SpecError::DialsIn),
            Self { events: None, replay: Some(_), .. } => Err(SpecError::NeedsEvents("replay")),
            Self { events: None, ranks: Some(_), .. } => Err(SpecError::NeedsEvents("ranks")),
            _ => self.sources().map(drop),
        }
    }

    /// The sockets of each rank, if they were given.
    pub fn sources(&self) -> Result<Option<BTreeMap<u32, Source>>, SpecError> {
        let Some(events) = self.events.clone() else { return Ok(None) };
        let first = Source { events, replay: self.replay.clone() };
        consecutive_ranks(&first, self.ranks.map_or(1, NonZeroU32::get)).map(Some)
    }

    pub(crate) fn is_paired(&self) -> bool {
        self.role.is_some_and(|role| role != Role::Both)
    }

    pub fn options(&self) -> StreamOptions {
        let Self { ignore_repeated_stores, offload_chunk_tokens, .. } = *self;
        StreamOptions { ignore_repeated_stores, offload_chunk_tokens }
    }

    /// Given paths take precedence over discovered ones.
    pub fn hash_hints(&self, discovered_paths: &BTreeMap<String, String>) -> HashHints {
        let release = self.engine_version.as_deref().and_then(release_of);
        let algorithm = self.hash_algorithm.as_ref().and_then(|name| name.parse().ok());
        let is_other =
            self.engine.is_some_and(|it| it != Engine::Vllm) || algorithm == Some(Algorithm::Sglang);
        let style = release
            .filter(|_| !is_other)
            .map(|it| if it < [0, 31, 0] { KeyStyle::Bare } else { KeyStyle::Tagged });
        let paths = discovered_paths.clone().into_iter().chain(self.lora_paths.clone().into_iter().flatten());
        HashHints { algorithm, seed: self.hash_seed.clone(), style, adapter_paths: Arc::new(paths.collect()) }
    }

    /// Whether both lead to the same streams, read by the same rules.
    pub fn follows_like(&self, other: &Self) -> bool {
        let is_discovered = self.events.is_none() || self.model.is_none();
        (&self.model, self.sources(), self.options()) == (&other.model, other.sources(), other.options())
            && (!is_discovered
                || (&self.url, self.engine, self.dials_in) == (&other.url, other.engine, other.dials_in))
    }
}

/// The three numbers of a version such as `v0.32.0+cpu` or `0.5.10.post1`.
pub(crate) fn release_of(version: &str) -> Option<[u32; 3]> {
    let mut numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next().and_then(Result::ok).unwrap_or(0)])
}

pub(crate) fn consecutive_ranks(first: &Source, ranks: u32) -> Result<BTreeMap<u32, Source>, SpecError> {
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(SpecError::Ranks);
    }
    let mut sources = BTreeMap::new();
    for rank in 0..ranks {
        let of_rank = |endpoint: &Endpoint| endpoint.of_rank(rank).ok_or(SpecError::Ranks);
        let replay = first.replay.as_ref().map(of_rank).transpose()?;
        sources.insert(rank, Source { events: of_rank(&first.events)?, replay });
    }
    let is_replay = |at: &&Endpoint| sources.values().any(|source| source.replay.as_ref() == Some(at));
    match sources.values().map(|source| &source.events).find(is_replay) {
        Some(shared) => Err(SpecError::Overlap(shared.clone())),
        None => Ok(sources),
    }
}

pub fn check_name(name: &str) -> Result<(), SpecError> {
    is_label(name, MAX_NAME_BYTES).then_some(()).ok_or(SpecError::Name)
}

pub fn check_model(model: &str) -> Result<(), SpecError> {
    is_label(model, MAX_MODEL_BYTES).then_some(()).ok_or(SpecError::Model)
}

fn is_label(text: &str, max_bytes: usize) -> bool {
    (1..=max_bytes).contains(&text.len()) && !text.contains(char::is_control)
}

fn in_any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<Option<T>, D::Error> {
    let read = |name: String| T::deserialize(name.to_ascii_lowercase().into_deserializer());
    Option::deserialize(from)?.map(read).transpose()
}
