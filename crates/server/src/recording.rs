//! Queries and decisions, on their way to the capture.

use std::time::Instant;

use kvatlas_capture::{Query, Routed};
use kvatlas_fleet::Scores;
use kvatlas_route::{Ask, Plan, RouteError};

use crate::registry::Registry;

impl Registry {
    /// Call it while the scores are held, so that no batch comes between them and their record.
    pub(crate) fn plan(&self, scores: &Scores, ask: Ask, now: Instant) -> Result<Plan, RouteError> {
        let plan = self.router.plan(scores, ask, now);
        let computes = plan.as_ref().ok().map(|plan| plan.prefill.as_ref().unwrap_or(&plan.answers));
        self.record(scores, computes.map(|it| Routed { stream: it.stream.id(), lease: it.lease.number() }));
        plan
    }

    #[inline]
    pub(crate) fn record(&self, scores: &Scores, routed: Option<Routed>) {
        if let Some(recorder) = &self.recorder {
            recorder.query(Query::answered(scores, routed));
        }
    }
}
