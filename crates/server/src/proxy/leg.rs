//! One worker's part in a request. However it ends, its lease ends with it.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hyper::header::HeaderValue;
use hyper::http::response::Parts;
use hyper::{HeaderMap, Method};
use kvatlas_fleet::Stream;
use kvatlas_openai::{Endpoint, Failure, Fault, Usage};
use kvatlas_route::{Ask, Contact, Decision, Ending, Plan, Profile, Role, RouteError};

use super::asked::Asked;
use super::headers;
use super::upstream::{Call, Reply};
use crate::api::error::{ApiError, Code};
use crate::probe::Identity;
use crate::registry::Registry;
use crate::reuse::Prediction;

pub(super) struct Outgoing {
    pub(super) endpoint: Endpoint,
    pub(super) body: Bytes,
    /// For TensorRT-LLM.
    pub(super) signature: Option<HeaderValue>,
}

impl Outgoing {
    pub(super) fn new(endpoint: Endpoint, body: impl Into<Bytes>) -> Self {
        Self { endpoint, body: body.into(), signature: None }
    }
}

pub(super) struct Leg {
    registry: Arc<Registry>,
    pub(super) decision: Decision,
    pub(super) identity: Arc<Identity>,
    /// An engine with a single rank may refuse to be told one.
    names_rank: bool,
    /// `None` if not all of the prompt is known, or another worker computes it.
    prediction: Option<Prediction>,
    /// That worker, with its hit.
    prefilled_by: Option<(String, usize)>,
    pub(super) has_computed: bool,
}

impl Leg {
    /// Chooses the worker that answers, and perhaps one that prefills, for the client's prompt or a longer one.
    pub(super) fn book(
        registry: &Arc<Registry>,
        asked: &Asked,
        longer: Option<&[u32]>,
        is_shunned: impl Fn(&str) -> bool,
    ) -> Result<(Self, Option<Self>), ApiError> {
        let admits =
            |stream: &Stream, profile: &Profile| profile.url.is_some() && !is_shunned(stream.worker());
        let unscored_tokens = if longer.is_some() { 0 } else { asked.prompt.unknown_tokens };
        let ask = Ask { admits: Some(&admits), unscored_tokens, ..Ask::default() };
        let tokens = longer.unwrap_or(&asked.prompt.ids);
        let planned = registry.fleet.score(&asked.model, asked.with_tokens(tokens), |scores| {
            registry.plan(&scores, ask, Instant::now())
        });
        let Plan { answers, prefill } =
            planned.map_err(|error| ApiError::of_model(error, registry))?.map_err(|error| match error {
                RouteError::NoCandidate => Code::NoHealthyWorker
                    .with(format!("no worker of the model {:?} has a `url`", asked.model)),
                _ => ApiError::of_route(error, &asked.model),
            })?;
        let is_known = longer.is_none() && asked.prompt.shortfall.is_none();
        let leg = |decision: Decision| {
            let prediction = Prediction {
                prompt: tokens.len(),
                available: decision.available_tokens,
                chosen: decision.cached_tokens,
            };
            let mut leg = Self::new(registry, decision);
            leg.prediction = is_known.then_some(prediction);
            leg
        };
        Ok((leg(answers), prefill.map(leg)))
    }

    pub(super) fn new(registry: &Arc<Registry>, decision: Decision) -> Self {
        let (identity, ranks) =
            registry.get(decision.stream.worker()).map(|it| it.identity_and_ranks()).unwrap_or_default();
        Self {
            registry: registry.clone(),
            decision,
            identity,
            names_rank: ranks > 1,
            prediction: None,
            prefilled_by: None,
            has_computed: false,
        }
    }

    pub(super) fn follow(&mut self, prefill: &Self) {
        (self.prediction, self.prefilled_by) =
            (None, Some((prefill.worker().into(), prefill.decision.cached_tokens)));
    }

    pub(super) fn worker(&self) -> &str {
        self.decision.stream.worker()
    }

    pub(super) fn role(&self) -> Role {
        self.decision.profile.role
    }

    pub(super) fn url(&self) -> &str {
        self.decision.profile.url.as_deref().unwrap_or_default()
    }

    pub(super) fn rank(&self) -> Option<u32> {
        self.names_rank.then(|| self.decision.stream.rank())
    }

    pub(super) async fn send(
        &self,
        outgoing: Outgoing,
        headers: &HeaderMap,
    ) -> Result<(Parts, Reply), Failure> {
        let signed = outgoing.signature.map(|signature| {
            let mut headers = headers.clone();
            headers.insert("x-trtllm-disagg-auth", signature);
            headers
        });
        let (headers, path) = (signed.as_ref().unwrap_or(headers), outgoing.endpoint.path());
        let sent = Call {
            url: self.url(),
            method: Method::POST,
            path,
            headers,
            rank: self.rank(),
            body: outgoing.body,
        }
        .send()
        .await;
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

    /// For a worker that will fetch blocks which it is not predicted to have.
    pub(super) fn expect_more(&mut self) {
        self.prediction = None;
    }

    /// Only for a success, since a client that the engine refuses must not learn what is cached.
    pub(super) fn describe(&self, asked: &Asked, to: &mut HeaderMap) {
        to.insert("x-kvatlas-worker", headers::text(self.worker()));
        to.insert("x-kvatlas-rank", self.decision.stream.rank().into());
        to.insert(
            "x-kvatlas-cached-tokens",
            self.prefilled_by.as_ref().map_or(self.decision.cached_tokens, |it| it.1).into(),
        );
        if let Some((worker, _)) = &self.prefilled_by {
            to.insert("x-kvatlas-prefill-worker", headers::text(worker));
        }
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
