//! One worker's part in a request. However it ends, its lease ends with it.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_openai::Usage;
use kvatlas_route::{Ask, Decision, Ending, Plan, Role, RouteError};

use crate::error::ApiError;
use crate::gist::Gist;
use crate::probe::Identity;
use crate::registry::Registry;

pub(crate) struct Leg {
    pub(crate) registry: Arc<Registry>,
    pub(crate) decision: Decision,
    pub(crate) identity: Arc<Identity>,
    /// An engine with a single rank may refuse to be told one.
    names_rank: bool,
    /// The worker that computes the prompt for this one, with its hit.
    pub(crate) prefilled_by: Option<(String, usize)>,
    pub(crate) has_computed: bool,
    has_first_token: bool,
}

impl Leg {
    /// Chooses the worker that answers, and perhaps one that prefills, for the client's prompt or a longer one.
    pub(crate) fn book(
        registry: &Arc<Registry>,
        gist: &Gist,
        longer: Option<&[u32]>,
        ask: Ask,
    ) -> Result<Result<(Self, Option<Self>), RouteError>, ApiError> {
        let (tokens, unknown) =
            longer.map_or((&gist.prompt.ids[..], gist.prompt.unscored_tokens), |it| (it, 0));
        let prompt = gist.with_tokens(tokens);
        let unscored_tokens = unknown + tokens.len() - prompt.tokens.len();
        let planned = registry.fleet.score(&gist.model, prompt, |scores| {
            registry.plan(&scores, Ask { unscored_tokens, ..ask }, Instant::now())
        });
        let is_known = longer.is_none() && gist.prompt.shortfall.is_none();
        let leg = |mut decision: Decision| {
            decision.forecast = decision.forecast.filter(|_| is_known);
            Self::new(registry, decision)
        };
        let planned = planned.map_err(|error| ApiError::of_model(error, registry))?;
        Ok(planned.map(|Plan { answers, prefill }| (leg(answers), prefill.map(leg))))
    }

    pub(crate) fn new(registry: &Arc<Registry>, decision: Decision) -> Self {
        let (identity, ranks) =
            registry.get(decision.stream.worker()).map(|it| it.identity_and_ranks()).unwrap_or_default();
        let (registry, names_rank) = (registry.clone(), ranks > 1);
        Self {
            registry,
            decision,
            identity,
            names_rank,
            prefilled_by: None,
            has_computed: false,
            has_first_token: false,
        }
    }

    pub(crate) fn follow(&mut self, prefill: &Self) {
        self.expect_more();
        self.prefilled_by = Some((prefill.worker().into(), prefill.decision.cached_tokens));
    }

    pub(crate) fn worker(&self) -> &str {
        self.decision.stream.worker()
    }

    pub(crate) fn role(&self) -> Role {
        self.decision.profile.role
    }

    pub(crate) fn rank(&self) -> Option<u32> {
        self.names_rank.then(|| self.decision.stream.rank())
    }

    pub(crate) fn note_first_token(&mut self) {
        self.has_computed = true;
        if !std::mem::replace(&mut self.has_first_token, true) {
            self.registry.router.first_token(self.decision.lease, Instant::now());
        }
    }

    pub(crate) fn compare(&self, usage: Option<Usage>) {
        if let (Some(forecast), Some(usage)) = (self.decision.forecast, usage) {
            let delivered = usage.cached_tokens().or(self.identity.tells_hits.then_some(0));
            self.registry.compare(self.worker(), forecast, usage.prompt_tokens, delivered);
        }
    }

    /// For a worker that will fetch blocks which it is not predicted to have.
    pub(crate) fn expect_more(&mut self) {
        self.decision.forecast = None;
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        let ending = if self.has_computed { Ending::Served } else { Ending::Failed };
        self.registry.router.release(self.decision.lease, ending, Instant::now());
    }
}
