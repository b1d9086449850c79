//! Learning a worker's model and event sockets from its HTTP routes.

use std::collections::BTreeMap;

use kvatlas_fleet::Stream;
use kvatlas_stream::{Endpoint, EndpointError, Source};
use reqwest::Client;
use thiserror::Error;

use crate::spec::check_model;
use crate::{Engine, EngineApi, ModelList, RequestError, SpecError, WorkerSpec};

/// All that it takes to follow a worker.
#[derive(Debug)]
pub struct Plan {
    pub names: ModelNames,
    /// Without them the worker can still be routed to.
    pub sources: Result<Sources, DiscoveryError>,
}

#[derive(Debug, Default)]
pub struct ModelNames {
    pub model: String,
    pub engine: Option<Engine>,
    pub(crate) aliases: Vec<String>,
    /// With their paths. `None` if the engine has not told them.
    pub adapters: Option<BTreeMap<String, String>>,
}

impl ModelNames {
    pub fn give_to(&self, stream: &Stream) {
        self.adapters.iter().flatten().for_each(|(adapter, _)| stream.add_adapter(adapter));
        self.aliases.iter().for_each(|alias| stream.add_alias(alias));
    }
}

pub(crate) type Sources = BTreeMap<u32, Source>;

#[derive(Debug, Error)]
pub enum DiscoveryError {
    #[error(transparent)]
    Request(#[from] RequestError),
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DiscoveryFault {
    RequestFailed,
    NoRoute,
    EventsOff,
    NoModel,
    UnusableAnswer,
}

impl DiscoveryError {
    pub fn kind(&self) -> DiscoveryFault {
        match self {
            Self::Request(_) => DiscoveryFault::RequestFailed,
            Self::NoRoute => DiscoveryFault::NoRoute,
            Self::EventsOff => DiscoveryFault::EventsOff,
            Self::NoModel => DiscoveryFault::NoModel,
            Self::Endpoint(_) | Self::Spec(_) => DiscoveryFault::UnusableAnswer,
        }
    }
}

/// Asks the engine for what the registration leaves out, and nothing if it is complete.
pub async fn plan(spec: &WorkerSpec, client: &Client) -> Result<Plan, DiscoveryError> {
    let given = spec.sources()?;
    if let (Some(model), Some(sources)) = (&spec.model, &given) {
        return Ok(Plan {
            names: ModelNames { model: model.clone(), ..ModelNames::default() },
            sources: Ok(sources.clone()),
        });
    }
    let engine = EngineApi { url: spec.url.as_ref().ok_or(SpecError::NoAddress)?, client };
    let sources = match given {
        Some(sources) => Ok(sources),
        None if spec.dials_in => Ok(Sources::new()),
        None => match engine.sources(spec.engine).await {
            Err(DiscoveryError::NoRoute) => {
                spec.usual_source.clone().map(|source| [(0, source)].into()).ok_or(DiscoveryError::NoRoute)
            }
            Err(error @ DiscoveryError::Request(RequestError { status: None, .. })) => return Err(error),
            outcome => outcome,
        },
    };
    let names = match (engine.models().await, spec.model.clone()) {
        (Ok(names), None) => names,
        (Ok(names), Some(model)) => ModelNames { model, aliases: Vec::new(), ..names },
        // An engine with an API key hides its models, but not its event sockets.
        (Err(_), Some(model)) => ModelNames { model, ..ModelNames::default() },
        (Err(error), None) => return Err(sources.err().unwrap_or(error)),
    };
    Ok(Plan { names, sources })
}

impl EngineApi<'_> {
    async fn sources(&self, engine: Option<Engine>) -> Result<Sources, DiscoveryError> {
        for candidate in Engine::candidates(engine) {
            if let Some(sources) = candidate.sources(*self).await? {
                return Ok(sources);
            }
        }
        Err(DiscoveryError::NoRoute)
    }

    async fn models(&self) -> Result<ModelNames, DiscoveryError> {
        let list = ModelList::ask(*self).await?.unwrap_or_default();
        let mut bases = list.bases().map(|card| card.id.clone());
        let model = bases.next().ok_or(DiscoveryError::NoModel)?;
        check_model(&model)?;
        Ok(ModelNames {
            model,
            engine: list.engine(),
            aliases: bases.collect(),
            adapters: Some(list.adapter_paths()),
        })
    }
}

/// An endpoint as an engine reports it, seen from outside. An address that only makes sense on the
/// engine's own machine stands for the host by which we reach it.
pub(crate) fn from_outside(reported: &str, engine_host: &str) -> Result<Endpoint, EndpointError> {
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
