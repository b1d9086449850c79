//! A lease that ends with its owner, however the request does.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use kvatlas_engines::Identity;
use kvatlas_openai::Usage;
use kvatlas_route::{Decision, Ending, LeaseId, Role};

use crate::registry::Registry;

/// One worker's part in a request.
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
    #[doc(hidden)]
    pub fn hand_out(&mut self) -> LeaseId {
        self.owns_lease = false;
        self.decision.lease
    }

    fn identity_and_ranks(&self) -> &(Arc<Identity>, usize) {
        let look_up =
            || self.registry.get(self.worker()).map(|it| it.identity_and_ranks()).unwrap_or_default();
        self.identity.get_or_init(look_up)
    }

    #[doc(hidden)]
    pub fn identity(&self) -> &Arc<Identity> {
        &self.identity_and_ranks().0
    }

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

    #[doc(hidden)]
    pub fn role(&self) -> Role {
        self.decision.role
    }

    /// The value for the header `x-data-parallel-rank`. `None` for an engine with a single rank, which may refuse it.
    pub fn rank(&self) -> Option<u32> {
        (self.identity_and_ranks().1 > 1).then(|| self.decision.stream.rank())
    }

    #[doc(hidden)]
    pub fn note_first_token(&mut self) {
        self.has_computed = true;
        if !std::mem::replace(&mut self.has_first_token, true) {
            self.registry.router.first_token(self.decision.lease, Instant::now());
        }
    }

    #[doc(hidden)]
    pub fn compare(&self, usage: Option<Usage>) {
        if let (Some(forecast), Some(usage)) = (self.decision.forecast, usage) {
            let delivered = usage.cached_tokens().or(self.identity().tells_hits.then_some(0));
            self.registry.compare(self.worker(), forecast, usage.prompt_tokens, delivered);
        }
    }

    /// For a worker that will fetch blocks which it is not predicted to have.
    #[doc(hidden)]
    pub fn expect_more(&mut self) {
        self.decision.forecast = None;
    }
}

impl std::fmt::Debug for Leg {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Leg").field("worker", &self.worker()).finish_non_exhaustive()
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
