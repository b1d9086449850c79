//! Leases that end with their owner, however the request does.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use kvatlas_capture::Lengths;
use kvatlas_engines::Identity;
use kvatlas_route::{Decision, Ending, Knowledge, LeaseId, Outcome};
use kvatlas_wire::Usage;

use crate::incidents::Incident;
use crate::queueing::Waited;
use crate::registry::Registry;
use crate::text::LengthCheck;
use crate::trace::Span;
use crate::worker::Worker;

/// The workers of one request. Their leases end when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    #[doc(hidden)]
    pub answers: Leg,
    #[doc(hidden)]
    pub prefill: Option<Leg>,
    #[doc(hidden)]
    pub waited: Option<Waited>,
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

    /// Takes the figures of the answer's `usage`. The hit is compared with the prediction, and a capture records all three.
    pub fn report_usage(
        &self,
        prompt_tokens: Option<usize>,
        cached_tokens: Option<usize>,
        completion_tokens: Option<usize>,
    ) {
        self.answers.compare(Some(Usage::new(prompt_tokens, cached_tokens, completion_tokens)), 0);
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
    /// Looked up only if it is needed.
    registration: OnceLock<Option<Arc<Worker>>>,
    identity: OnceLock<Arc<Identity>>,
    has_outcome: AtomicBool,
    /// The worker that computes the prompt for this one, with its hit.
    #[doc(hidden)]
    pub prefilled_by: Option<(String, usize)>,
    /// That of the choice of the worker which computes the prompt.
    #[doc(hidden)]
    pub knowledge: Knowledge,
    #[doc(hidden)]
    pub length_check: Option<LengthCheck>,
    #[doc(hidden)]
    pub has_computed: bool,
    /// Of its attempt.
    #[doc(hidden)]
    pub span: Span,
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

    /// The value for the header `x-data-parallel-rank`. `None` for an engine with a single rank, which may refuse it,
    /// and until it is known how a node of several numbers its ranks.
    pub fn rank(&self) -> Option<u32> {
        self.registration()?.rank_in_requests(self.decision.stream.rank())
    }
}

#[doc(hidden)]
impl Leg {
    pub(crate) fn new(registry: &Arc<Registry>, decision: Decision) -> Self {
        Self {
            registry: registry.clone(),
            knowledge: decision.knowledge,
            decision,
            registration: OnceLock::new(),
            identity: OnceLock::new(),
            has_outcome: false.into(),
            prefilled_by: None,
            length_check: None,
            has_computed: false,
            span: Span::default(),
            has_first_token: false,
            owns_lease: true,
        }
    }

    /// Leaves the lease to a caller that will release it by its id.
    pub fn hand_out(&mut self) -> LeaseId {
        self.owns_lease = false;
        self.decision.lease
    }

    /// `None` if the worker had left before it was first needed.
    pub fn registration(&self) -> Option<&Arc<Worker>> {
        self.registration.get_or_init(|| self.registry.get(self.worker())).as_ref()
    }

    pub fn identity(&self) -> &Arc<Identity> {
        self.identity
            .get_or_init(|| self.registration().map(|it| it.identity_and_ranks().0).unwrap_or_default())
    }

    /// The worker has sent output, which shows its other requests that it is at work.
    pub fn note_output(&mut self, now: Instant) {
        self.note_first_token();
        self.registration().inspect(|worker| worker.activity.note_progress(now));
    }

    /// Only the first counts, except that a success takes back the failure of a request that seemed to hang.
    pub fn report(&self, outcome: Outcome) {
        if outcome == Outcome::Success {
            self.registration().inspect(|worker| worker.activity.note_progress(Instant::now()));
        }
        match (self.has_outcome.swap(true, Ordering::Relaxed), outcome) {
            (false, _) => self.registry.report_outcome(&self.decision, outcome),
            (true, Outcome::Success) => self.registry.report_outcome(&self.decision, Outcome::LateSuccess),
            (true, _) => {}
        }
    }

    pub fn note_incident(&self, incident: Incident, cause: Option<&str>) {
        self.registry.incidents.note(incident, self.worker(), Some(self.decision.stream.rank()), cause);
    }

    /// The worker that prefills for it, until the first token.
    pub(crate) fn awaited_partner(&self) -> Option<Arc<Worker>> {
        self.registry.get(&self.prefilled_by.as_ref().filter(|_| !self.has_first_token)?.0)
    }

    /// The engine will choose among several ranks itself, so nothing can be said of the hit.
    fn has_unnamed_rank(&self) -> bool {
        self.rank().is_none() && self.registration().is_some_and(|it| it.identity_and_ranks().1 > 1)
    }

    /// For an error that is to be judged after the lease has ended. `None` if a failure has been reported already.
    pub fn defer_outcome(&self) -> Option<Box<Decision>> {
        (!self.has_outcome.swap(true, Ordering::Relaxed)).then(|| self.decision.clone().into())
    }

    /// That of the worker which computes the prompt.
    pub fn predicted_hit(&self) -> usize {
        let own = if self.has_unnamed_rank() { 0 } else { self.decision.cached_tokens };
        self.prefilled_by.as_ref().map_or(own, |&(_, hit)| hit)
    }

    pub fn note_first_token(&mut self) {
        self.has_computed = true;
        if !std::mem::replace(&mut self.has_first_token, true) {
            self.record_first_token();
            self.registry.first_token(self.decision.lease);
        }
    }

    /// Takes what the answer has told. A stream that tells no length is taken to have a token in each chunk.
    pub fn compare(&self, usage: Option<Usage>, chunks: usize) {
        let prompt_tokens = usage.and_then(|it| it.prompt_tokens);
        if let Some((check, tokens)) = self.length_check.zip(prompt_tokens) {
            self.registry.text.note_length(self.decision.stream.model(), check, tokens);
        }
        let comparable = usage.filter(|_| !self.has_unnamed_rank());
        let told = Lengths {
            prompt_tokens,
            cached_tokens: comparable
                .and_then(|it| it.cached_tokens().or(self.identity().tells_hits.then_some(0))),
            output_tokens: usage.and_then(|it| it.completion_tokens).or(Some(chunks).filter(|&it| it > 0)),
        };
        self.record_usage(Lengths { output_tokens: usage.and_then(|it| it.completion_tokens), ..told });
        let forecast = comparable.and(self.decision.forecast).map(|it| (self.worker(), it));
        self.registry.compare(self.decision.lease, forecast, told);
    }

    /// For a worker that will fetch blocks which it is not predicted to have.
    pub fn expect_more(&mut self) {
        self.decision.forecast = None;
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        if self.decision.is_trial {
            self.report(Outcome::Unknown);
        }
        let ending = if self.has_computed { Ending::Served } else { Ending::Failed };
        if self.owns_lease {
            self.registry.release(self.decision.lease, ending);
        }
    }
}
