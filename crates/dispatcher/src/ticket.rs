//! Leases that end with their owner, however the request does.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use kvatlas_engines::Identity;
use kvatlas_route::{Decision, Ending, LeaseId};
use kvatlas_wire::Usage;

use crate::registry::Registry;

/// The workers of one request. Their leases end when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    #[doc(hidden)]
    pub answers: Leg,
    #[doc(hidden)]
    pub prefill: Option<Leg>,
}

impl Ticket {
    /// The worker that gives the answer.
    pub fn worker(&self) -> &Leg {
        &self.answers
    }

    /// The worker that is to compute the prompt for it, until the first token.
    pub fn prefill_worker(&self) -> Option<&Leg> {
        self.prefill.as_ref()
    }

    /// Says that the prefill is over. Call it at the first token, or at an answer that is not streamed.
    /// A ticket that is dropped without it counts as a failure, which leaves nothing in the cache.
    pub fn first_token(&mut self) {
        self.answers.note_first_token();
        self.prefill.take().iter_mut().for_each(Leg::note_first_token);
    }

    #[doc(hidden)]
    pub fn legs(&mut self) -> impl Iterator<Item = &mut Leg> {
        self.prefill.iter_mut().chain([&mut self.answers])
    }
}

/// One worker's part in a request.
#[derive(derive_more::Debug)]
#[debug("Leg({:?})", self.worker())]
pub struct Leg {
    #[doc(hidden)]
    pub registry: Arc<Registry>,
    #[doc(hidden)]
    pub decision: Decision,
    /// With the number of its ranks. Looked up only if it is needed.
    identity: OnceLock<(Arc<Identity>, usize)>,
    /// The worker that computes the prompt for this one, with its hit.
    #[doc(hidden)]
    pub prefilled_by: Option<(String, usize)>,
    #[doc(hidden)]
    pub has_computed: bool,
    has_first_token: bool,
    owns_lease: bool,
}

impl Leg {
    /// Its HTTP address, unless it was registered without one.
    pub fn url(&self) -> Option<&str> {
        self.decision.profile.url.as_deref()
    }

    /// Its score for the prompt.
    pub fn cached_tokens(&self) -> usize {
        self.decision.cached_tokens
    }

    /// Its name.
    pub fn worker(&self) -> &str {
        self.decision.stream.worker()
    }

    /// The value for the header `x-data-parallel-rank`. `None` for an engine with a single rank, which may refuse it.
    pub fn rank(&self) -> Option<u32> {
        (self.identity_and_ranks().1 > 1).then(|| self.decision.stream.rank())
    }
}

#[doc(hidden)]
impl Leg {
    pub(crate) fn new(registry: &Arc<Registry>, decision: Decision) -> Self {
        Self {
            registry: registry.clone(),
            decision,
            identity: OnceLock::new(),
            prefilled_by: None,
            has_computed: false,
            has_first_token: false,
            owns_lease: true,
        }
    }

    /// Leaves the lease to a caller that will release it by its id.
    pub fn hand_out(&mut self) -> LeaseId {
        self.owns_lease = false;
        self.decision.lease
    }

    fn identity_and_ranks(&self) -> &(Arc<Identity>, usize) {
        let look_up =
            || self.registry.get(self.worker()).map(|it| it.identity_and_ranks()).unwrap_or_default();
        self.identity.get_or_init(look_up)
    }

    pub fn identity(&self) -> &Arc<Identity> {
        &self.identity_and_ranks().0
    }

    pub fn note_first_token(&mut self) {
        self.has_computed = true;
        if !std::mem::replace(&mut self.has_first_token, true) {
            self.registry.router.first_token(self.decision.lease, Instant::now());
        }
    }

    pub fn compare(&self, usage: Option<Usage>) {
        if let (Some(forecast), Some(usage)) = (self.decision.forecast, usage) {
            let delivered = usage.cached_tokens().or(self.identity().tells_hits.then_some(0));
            self.registry.compare(self.worker(), forecast, usage.prompt_tokens, delivered);
        }
    }

    /// For a worker that will fetch blocks which it is not predicted to have.
    pub fn expect_more(&mut self) {
        self.decision.forecast = None;
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        let ending = if self.has_computed { Ending::Served } else { Ending::Failed };
        if self.owns_lease {
            self.registry.router.release(self.decision.lease, ending, Instant::now());
        }
    }
}
