//! What is done when an attempt has failed.

use std::time::{Duration, Instant};

use kvatlas_openai::{Decode, Failure, Fault, Flow, write_event};
use serde_json::json;
use tracing::debug;

use super::{Exchange, Relay, State};
use crate::error::Code;
use crate::proxy::Resume;

/// A request that came as ids has not needed its tokenizer before.
const TOKENIZER_PATIENCE: Duration = Duration::from_secs(5);

impl Exchange {
    pub(super) async fn recover(&mut self, worker: String, Failure { fault, detail }: Failure) -> State {
        self.proxy.faults.count(fault.name());
        debug!(worker, fault = fault.name(), attempt = self.attempts, "an attempt failed");
        self.last_failure = Some(format!("the worker {worker:?} failed ({}): {detail}", fault.name()));
        let (is_free, is_the_workers_fault) = match fault {
            Fault::Refused => {
                self.whole.get_or_insert(Err(Code::InvalidRequest.with(&detail)));
                let state = self.give_up("another would refuse it too");
                self.outcome = Some("refused");
                return state;
            }
            Fault::Unreachable => (true, true),
            Fault::IgnoredIds => (false, self.incoming.operation != kvatlas_openai::Operation::Chat),
            Fault::Broken | Fault::Stalled | Fault::Unavailable | Fault::Failed | Fault::Malformed => {
                (false, true)
            }
        };
        match self.partner.take() {
            Some(partner) if fault == Fault::Failed && partner != worker => {
                let pair = [worker, partner];
                pair.iter()
                    .filter_map(|name| self.proxy.registry.get(name))
                    .for_each(|it| it.doubt_identity());
                self.suspects.extend(pair);
            }
            _ => self.shunned.extend(is_the_workers_fault.then_some(worker)),
        }
        match self.mend().await {
            Ok(Flow::Done) => return self.succeed(None),
            Ok(Flow::More) => {}
            Err(why) => return self.give_up(&why),
        }
        if self.attempts >= self.proxy.settings.max_attempts {
            return self.give_up("it has had its --max-attempts");
        }
        if !is_free && !self.proxy.retries.spend(Instant::now()) {
            self.proxy.attempts.count("over_budget");
            return self.give_up("--retry-budget is spent");
        }
        self.proxy.attempts.count(if self.has_begun { "resumed" } else { "retried" });
        State::Ready
    }

    /// Makes the stream ready for another worker, or ends it if nothing of it is missing.
    async fn mend(&mut self) -> Result<Flow, String> {
        match (self.proxy.settings.resume, &mut self.relay) {
            (Resume::Off, _) => Err("--resume is off".into()),
            _ if !self.has_begun => Ok(Flow::More),
            (Resume::Retry, _) => Err("the answer had begun, and --resume is not tokens".into()),
            (Resume::Tokens, Relay::Plain(_, why)) => Err(why.clone()),
            (Resume::Tokens, Relay::Resumable(continuation)) => {
                let model = match self.proxy.registry.fleet.base_model(&self.incoming.parsed.model) {
                    Ok(base) if continuation.needs_decoding() => {
                        self.proxy.text.model(&base, TOKENIZER_PATIENCE).await
                    }
                    _ => None,
                };
                let decode =
                    model.map(|model| move |ids: &[u32], skips_special| model.decode(ids, skips_special));
                Ok(continuation.after_break(decode.as_ref().map(|it| it as Decode), &mut self.out)?)
            }
        }
    }

    /// A stream that has begun ends in an error event, and without `[DONE]`.
    pub(super) fn give_up(&mut self, why: &str) -> State {
        let error =
            Code::WorkerFailed.with(format!("{}; {why}", self.last_failure.take().unwrap_or_default()));
        self.outcome = Some(error.code.name());
        if self.has_begun {
            write_event(
                &mut self.out,
                json!({"error": {"code": error.code.name(), "message": error.message}}),
            );
        } else {
            self.whole.get_or_insert(Err(error));
        }
        State::Ended
    }
}
