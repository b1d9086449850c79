//! Learning a worker's model and event sockets from its HTTP routes.

mod sglang;
mod vllm;

use std::collections::BTreeMap;
use std::time::Duration;

use kvatlas_stream::{Endpoint, EndpointError, Source};
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use thiserror::Error;

use crate::spec::{Engine, check_model};
use crate::url::root_cause;
use crate::{HttpUrl, SpecError, WorkerSpec};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// All that it takes to follow a worker.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) names: ModelNames,
    pub(crate) sources: Sources,
}

#[derive(Debug, Default)]
pub(crate) struct ModelNames {
    pub(crate) model: String,
    pub(crate) aliases: Vec<String>,
    /// With their paths.
    pub(crate) adapters: BTreeMap<String, String>,
}

type Sources = BTreeMap<u32, Source>;

#[derive(Debug, Error)]
pub(crate) enum DiscoveryError {
    #[error("GET {address} failed: {cause}")]
    Request { address: String, cause: String },
    #[error(
        "the engine does not tell its event sockets (vLLM does from 0.31, SGLang from 0.5.13); give `events`"
    )]
    NoRoute,
    #[error("the engine publishes no KV events; start it with --kv-events-config")]
    EventsOff,
    #[error("the engine lists no base model at /v1/models; give `model`")]
    NoModel,
    #[error("the engine reports an endpoint that cannot be used: {0}")]
    Endpoint(#[from] EndpointError),
    #[error("what the engine reports cannot be used: {0}")]
    Spec(#[from] SpecError),
}

impl DiscoveryError {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Request { .. } => "request_failed",
            Self::NoRoute => "no_route",
            Self::EventsOff => "events_off",
            Self::NoModel => "no_model",
            Self::Endpoint(_) | Self::Spec(_) => "unusable_answer",
        }
    }
}

/// Asks the engine for what the registration leaves out, and nothing if it is complete.
pub(crate) async fn plan(spec: &WorkerSpec, client: &Client) -> Result<Plan, DiscoveryError> {
    let given = spec.sources()?;
    if let (Some(model), Some(sources)) = (&spec.model, &given) {
        return Ok(Plan {
            names: ModelNames { model: model.clone(), ..ModelNames::default() },
            sources: sources.clone(),
        });
    }
    let engine = EngineApi { url: spec.url.as_ref().ok_or(SpecError::NoAddress)?, client };
    let sources = match given {
        Some(sources) => sources,
        None => engine.sources(spec.engine).await?,
    };
    let names = match (engine.models().await, spec.model.clone()) {
        (Ok(names), None) => names,
        (Ok(names), Some(model)) => ModelNames { model, aliases: Vec::new(), ..names },
        // An engine with an API key hides its models, but not its event sockets.
        (Err(_), Some(model)) => ModelNames { model, ..ModelNames::default() },
        (Err(error), None) => return Err(error),
    };
    Ok(Plan { names, sources })
}

struct EngineApi<'a> {
    url: &'a HttpUrl,
    client: &'a Client,
}

#[derive(Deserialize)]
struct ModelList {
    data: Vec<ModelCard>,
}

#[derive(Deserialize)]
struct ModelCard {
    id: String,
    parent: Option<String>,
    root: Option<String>,
}

impl EngineApi<'_> {
    async fn sources(&self, engine: Option<Engine>) -> Result<Sources, DiscoveryError> {
        if engine != Some(Engine::Sglang)
            && let Some(ranks) = self.get(vllm::ROUTE).await?
        {
            return vllm::sources(ranks, self.url.host());
        }
        if engine != Some(Engine::Vllm)
            && let Some(info) = self.get(sglang::ROUTE).await?
        {
            return sglang::sources(info, self.url.host());
        }
        Err(DiscoveryError::NoRoute)
    }

    async fn models(&self) -> Result<ModelNames, DiscoveryError> {
        let cards = self.get::<ModelList>("/v1/models").await?.map(|list| list.data).unwrap_or_default();
        let (bases, adapters): (Vec<_>, Vec<_>) = cards.into_iter().partition(|card| card.parent.is_none());
        let mut bases = bases.into_iter().map(|card| card.id);
        let model = bases.next().ok_or(DiscoveryError::NoModel)?;
        check_model(&model)?;
        Ok(ModelNames {
            model,
            aliases: bases.collect(),
            adapters: adapters.into_iter().map(|card| (card.id, card.root.unwrap_or_default())).collect(),
        })
    }

    /// `None` if there is no such route.
    async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<Option<T>, DiscoveryError> {
        let address = self.url.join(route);
        let failure = |cause: String| DiscoveryError::Request { address: address.clone(), cause };
        let broken = |error: reqwest::Error| failure(root_cause(&error));
        let mut response = self.client.get(&address).timeout(ANSWER_TIMEOUT).send().await.map_err(broken)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(None),
            status => return Err(failure(format!("the answer is {status}"))),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(failure(format!("the answer is longer than {MAX_ANSWER_BYTES} bytes")));
            }
        }
        // The parser's message may quote the answer at any length.
        let unreadable = |error: serde_json::Error| failure(format!("{:.200}", error.to_string()));
        serde_json::from_slice(&body).map(Some).map_err(unreadable)
    }
}

/// An endpoint as an engine reports it, seen from outside. An address that only makes sense on the
/// engine's own machine stands for the host by which we reach it.
fn from_outside(reported: &str, engine_host: &str) -> Result<Endpoint, EndpointError> {
    let endpoint: Endpoint = reported.parse()?;
    let is_local =
        |host: &str| host.parse().map_or(host == "localhost", |ip: std::net::IpAddr| ip.is_loopback());
    Ok(match &endpoint {
        Endpoint::Tcp { host, port }
            if endpoint.is_wildcard() || (is_local(host) && !is_local(engine_host)) =>
        {
            Endpoint::Tcp { host: engine_host.to_owned(), port: *port }
        }
        _ => endpoint,
    })
}

#[cfg(test)]
mod tests {
    use super::from_outside;

    #[test]
    fn only_the_engines_own_names_for_itself_are_replaced() {
        for (reported, host, seen) in [
            ("tcp://*:1", "pod", "tcp://pod:1"),
            ("tcp://[::]:1", "fd00::1", "tcp://[fd00::1]:1"),
            ("tcp://127.0.0.1:1", "pod", "tcp://pod:1"),
            ("tcp://127.0.0.1:1", "::1", "tcp://127.0.0.1:1"),
            ("tcp://10.0.0.2:1", "pod", "tcp://10.0.0.2:1"),
            ("ipc:///kv", "pod", "ipc:///kv"),
        ] {
            assert_eq!(from_outside(reported, host).unwrap().to_string(), seen);
        }
    }
}
