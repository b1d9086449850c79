//! One health check, with what it takes to tell a lost probe or a busy engine from an outage.

use std::time::{Duration, Instant};

use kvatlas_engines::{EngineApi, Miss, RequestError};
use tokio::time::sleep;

use crate::worker::Worker;

const RECHECK_PAUSE: Duration = Duration::from_millis(200);
/// An engine whose health check has not returned for so long, and that shows no progress, is not just busy.
const LONGEST_BUSY: Duration = Duration::from_secs(120);

pub(super) enum Verdict {
    Well,
    Failing(RequestError),
    /// Nothing of any kind has come from it.
    Silent(RequestError),
    /// We could not ask.
    Unknown,
}

#[derive(Default)]
pub(super) struct HealthCheck {
    busy_since: Option<Instant>,
}

impl HealthCheck {
    /// A worker that is not `in_service` has nothing to lose, and so is asked only once.
    pub(super) async fn run(&mut self, engine: EngineApi<'_>, in_service: bool, worker: &Worker) -> Verdict {
        let reached = |address| worker.note_address(address);
        let progress = worker.last_progress();
        let began = Instant::now();
        let busy_since = self.busy_since.take().unwrap_or(began);
        let is_fault = |error: &RequestError| error.status.is_none_or(|status| status.is_server_error());
        let check = async || engine.check("/health", &reached).await.err().filter(is_fault);
        let Some(first) = check().await else { return Verdict::Well };
        let error = match first.miss {
            _ if !in_service => first,
            // SGLang checks its health by generating a token, which waits behind a long prefill.
            Some(Miss::Silence) => match engine.check("/v1/models", &reached).await {
                Err(error @ RequestError { miss: Some(Miss::Refusal | Miss::OwnShortage), .. }) => error,
                Err(RequestError { miss: Some(Miss::Silence), .. }) if worker.last_progress() == progress => {
                    first
                }
                _ if busy_since.max(worker.last_progress()).elapsed() > LONGEST_BUSY => {
                    return Verdict::Failing(first);
                }
                _ => {
                    self.busy_since = Some(busy_since);
                    return Verdict::Well;
                }
            },
            _ => {
                sleep(RECHECK_PAUSE).await;
                match check().await {
                    None => return Verdict::Well,
                    Some(RequestError { miss: Some(Miss::Silence), .. }) => first,
                    Some(second) => second,
                }
            }
        };
        match error.miss {
            Some(Miss::OwnShortage) => Verdict::Unknown,
            Some(Miss::Silence) if in_service => Verdict::Silent(error),
            // An engine that is only slow to answer this route must not lose its requests.
            Some(Miss::Silence) => match engine.check("/v1/models", &reached).await {
                Err(RequestError { miss: Some(Miss::Silence), .. }) => Verdict::Silent(error),
                _ => Verdict::Failing(error),
            },
            _ => Verdict::Failing(error),
        }
    }
}
