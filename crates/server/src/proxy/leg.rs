//! One worker's part in a request. However it ends, its lease ends with it.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hyper::http::response::Parts;
use hyper::{HeaderMap, Method};
use kvatlas_fleet::{Prompt, Stream};
use kvatlas_openai::{Endpoint, Failure, Fault, Usage};
use kvatlas_route::{Ask, Contact, Decision, Ending, Profile};

use super::asked::Asked;
use super::headers;
use super::upstream::{Call, Reply};
use crate::api::error::{ApiError, Code};
use crate::probe::Identity;
use crate::registry::Registry;
use crate::reuse::Prediction;

pub(super) struct Leg {
    registry: Arc<Registry>,
    decision: Decision,
    pub(super) identity: Arc<Identity>,
    /// An engine with a single rank may refuse to be told one.
    names_rank: bool,
    /// `None` if not all of the prompt is known.
    prediction: Option<Prediction>,
    pub(super) has_computed: bool,
}

impl Leg {
    /// Chooses a worker for the client's prompt, or for a longer one.
    pub(super) fn book(
        registry: &Arc<Registry>,
        asked: &Asked,
        longer: Option<&[u32]>,
        shunned: &[String],
    ) -> Result<Self, ApiError> {
        let admits = |stream: &Stream, profile: &Profile| {
            profile.url.is_some() && shunned.iter().all(|name| name != stream.worker())
        };
        let unscored_tokens = if longer.is_some() { 0 } else { asked.prompt.unknown_tokens };
        let ask = Ask { admits: Some(&admits), unscored_tokens, ..Ask::default() };
        let tokens = longer.unwrap_or(&asked.prompt.ids);
        let prompt =
            Prompt { tokens, adapter: asked.adapter.as_deref(), salt: asked.salt.as_deref(), media: &[] };
        let routed =
            registry.fleet.score(&asked.model, prompt, |scores| registry.route(&scores, ask, Instant::now()));
        let decision = routed.map_err(|error| ApiError::of_model(error, registry))?.map_err(|_| {
            Code::NoHealthyWorker
                .with(format!("no worker of the model {:?} is healthy and has a `url`", asked.model))
        })?;
        let (identity, ranks) =
            registry.get(decision.stream.worker()).map(|it| it.identity_and_ranks()).unwrap_or_default();
        let prediction = Prediction {
            prompt: tokens.len(),
            available: decision.available_tokens,
            chosen: decision.cached_tokens,
        };
        Ok(Self {
            registry: registry.clone(),
            names_rank: ranks > 1,
            prediction: (longer.is_none() && asked.prompt.shortfall.is_none()).then_some(prediction),
            decision,
            identity,
            has_computed: false,
        })
    }

    pub(super) fn worker(&self) -> &str {
        self.decision.stream.worker()
    }

    pub(super) async fn send(
        &self,
        endpoint: Endpoint,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<(Parts, Reply), Failure> {
        let url = self.decision.profile.url.as_deref().unwrap_or_default();
        let rank = self.names_rank.then(|| self.decision.stream.rank());
        let sent =
            Call { url, method: Method::POST, path: endpoint.path(), headers, rank, body }.send().await;
        if let Err(Failure { fault: Fault::Unreachable, detail }) = &sent
            && let Some(worker) = self.registry.get(self.worker())
        {
            worker.note_contact(Contact::Failing, Some(format!("the proxy cannot connect: {detail}")));
        }
        sent
    }

    pub(super) fn note_first_token(&mut self) {
        if !std::mem::replace(&mut self.has_computed, true) {
            self.registry.router.first_token(self.decision.lease, Instant::now());
        }
    }

    pub(super) fn compare(&self, usage: Option<Usage>) {
        if let (Some(prediction), Some(usage)) = (self.prediction, usage)
            && let Some(worker) = self.registry.get(self.worker())
        {
            worker.reuse.lock().count(prediction, usage.prompt_tokens, usage.cached_tokens());
        }
    }

    /// Only for a success, since a client that the engine refuses must not learn what is cached.
    pub(super) fn describe(&self, asked: &Asked, to: &mut HeaderMap) {
        to.insert("x-kvatlas-worker", headers::text(self.worker()));
        to.insert("x-kvatlas-rank", self.decision.stream.rank().into());
        to.insert("x-kvatlas-cached-tokens", self.decision.cached_tokens.into());
        if let Some(shortfall) = &asked.prompt.shortfall {
            to.insert("x-kvatlas-fallback", headers::text(shortfall.reason.name()));
        }
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        let ending = if self.has_computed { Ending::Served } else { Ending::Failed };
        self.registry.router.release(self.decision.lease, ending, Instant::now());
    }
}
