//! After a turn, bringing its reply to the prefill worker of the next. `docs/disaggregation.md` has the rules.

mod handles;
mod job;

use std::sync::Arc;
use std::time::Duration;

use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_wire::Turn;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use self::handles::Handles;
use self::job::Job;
use super::Proxy;
use super::client::ClientRequest;
use super::settings::WarmBy;

const MAX_JOBS: usize = 256;
const JOB_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a turn was not warmed.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum Skip {
    NotPaired,
    /// There is no single reply to add.
    NoReply,
    NotTokenized,
    AlreadyCached,
    /// The prefill worker had other work for too long.
    Busy,
    Overloaded,
    NoWorker,
    /// The engine, its runtime or its settings lack what it takes.
    Unsupported,
    NotAtSource,
    Failed,
}

impl Skip {
    fn name(self) -> &'static str {
        self.into()
    }
}

pub(super) struct Warming {
    jobs: Arc<Semaphore>,
    handles: Mutex<Handles>,
    results: Counters,
}

impl Warming {
    pub(super) fn new(page: &mut Page) -> Self {
        let results = Counters::register(page, "warmings", "What came of warming a turn", "result");
        Self { jobs: Semaphore::new(MAX_JOBS).into(), handles: Mutex::default(), results }
    }

    /// Returns at once. A job runs on the proxy's thread, and ends with it.
    pub(super) fn after_turn(
        &self,
        proxy: &Arc<Proxy>,
        request: &Arc<ClientRequest>,
        turn: Option<(Turn, &Leg)>,
    ) {
        let Some(way) = proxy.settings.warming() else { return };
        let Some((turn, decode)) = turn else { return self.results.count(Skip::NotPaired.name()) };
        if way == WarmBy::Transfer && decode.identity().quirks().keeps_turns {
            return self
                .results
                .count(self.handles.lock().keep(request, turn, decode).map_or_else(Skip::name, |()| "kept"));
        }
        let Ok(permit) = self.jobs.clone().try_acquire_owned() else {
            return self.results.count(Skip::Overloaded.name());
        };
        let job = Job {
            proxy: proxy.clone(),
            request: request.clone(),
            way,
            turn,
            source: decode.decision.stream.clone(),
            source_profile: decode.decision.profile.clone(),
            prefill: decode.prefilled_by.clone().map(|(worker, _)| worker),
        };
        tokio::spawn(async move {
            let outcome = timeout(JOB_TIMEOUT, job.run()).await.unwrap_or(Err(Skip::Failed));
            job.proxy.warming.results.count(outcome.map_or_else(Skip::name, |()| "warmed"));
            drop(permit);
        });
    }

    pub(super) fn count_fetch(&self, has_worked: bool) {
        self.results.count(if has_worked { "warmed" } else { Skip::Failed.name() });
    }

    /// What lets a vLLM prefill worker fetch the turn that this prompt extends. It is given out once.
    pub(super) fn earlier_turn(
        &self,
        proxy: &Proxy,
        request: &ClientRequest,
        prefill: &mut Leg,
    ) -> Option<Value> {
        let handle = (proxy.settings.warming() == Some(WarmBy::Transfer))
            .then(|| self.handles.lock().take(request))??;
        let params = handle.into_params_for(prefill, &proxy.registry)?;
        prefill.expect_more();
        Some(params)
    }
}
