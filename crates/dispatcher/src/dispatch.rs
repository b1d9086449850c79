//! The one way from a prompt to its workers.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_capture::{Query, Routed};
use kvatlas_fleet::{ModelError, Prompt, Scores};
use kvatlas_route::{Demand, Plan, Purpose, RouteError};
use thiserror::Error;

use crate::leg::Leg;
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

#[derive(Debug, Error)]
pub enum DispatchError {
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Route(#[from] RouteError),
}

impl Registry {
    /// `read` holds up changes to the workers, so it should be brief.
    #[inline]
    pub fn score<T>(
        &self,
        model: &str,
        prompt: Prompt,
        read: impl FnOnce(Scores) -> T,
    ) -> Result<T, ModelError> {
        self.fleet.score(model, prompt, |scores| {
            self.record(&scores, None);
            read(scores)
        })
    }

    /// Scores a prompt, and checks, pairs and books its workers.
    pub fn dispatch(
        self: &Arc<Self>,
        model: &str,
        prompt: Prompt,
        demand: Demand,
    ) -> Result<Ticket, DispatchError> {
        let Plan { answers, prefill } = self.fleet.score(model, prompt, |scores| {
            let plan = self.router.submit(&scores, demand, Instant::now());
            if matches!(demand.purpose, Purpose::Serve | Purpose::ServeBatch) {
                let computes = plan.as_ref().ok().map(|plan| plan.prefill.as_ref().unwrap_or(&plan.answers));
                self.record(
                    &scores,
                    computes.map(|it| Routed { stream: it.stream.id(), lease: it.lease.number() }),
                );
            }
            plan
        })??;
        let (mut answers, prefill) = (Leg::new(self, answers), prefill.map(|it| Leg::new(self, it)));
        answers.prefilled_by = prefill.as_ref().map(|it| (it.worker().into(), it.cached_tokens()));
        Ok(Ticket { answers, prefill })
    }

    /// Call it while the scores are held, so that no batch comes between them and their record.
    #[inline]
    fn record(&self, scores: &Scores, routed: Option<Routed>) {
        if let Some(recorder) = &self.recorder {
            recorder.query(Query::answered(scores, routed));
        }
    }
}
