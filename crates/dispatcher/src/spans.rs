//! What the spans of tokenizing, a decision and an attempt say. The names that begin with `gen_ai` are OpenTelemetry's.

use std::time::SystemTime;

use kvatlas_capture::Lengths;
use kvatlas_wire::Route;
use opentelemetry::KeyValue;

use crate::registry::DispatchError;
use crate::text::Tokenized;
use crate::trace::{Parent, count, text};
use crate::{Leg, Ticket};

impl Parent {
    pub async fn tokenizing<E>(
        &self,
        work: impl Future<Output = Result<Tokenized, E>>,
    ) -> Result<Tokenized, E> {
        let span = self.child("tokenize");
        let done = work.await;
        match &done {
            Ok(Tokenized { ids, shortfall, source, .. }) => span.record(|| {
                [
                    count("kvatlas.known_tokens", ids.len()),
                    text("kvatlas.tokenizer", <&str>::from(*source)),
                    shortfall.as_ref().and_then(|it| text("kvatlas.fallback", it.reason.name())),
                ]
            }),
            Err(_) => span.fail("not_tokenized"),
        }
        done
    }

    /// A request that is queued has had no decision yet.
    #[inline]
    pub fn deciding(
        &self,
        dispatch: impl FnOnce() -> Result<Ticket, DispatchError>,
    ) -> Result<Ticket, DispatchError> {
        let began = self.is_on().then(SystemTime::now);
        let decided = dispatch();
        if let Some(began) = began.filter(|_| !matches!(decided, Err(DispatchError::Queued(..)))) {
            let span = self.child_since("decide", began);
            match &decided {
                Ok(Ticket { answers, prefill, .. }) => span.record(|| {
                    [
                        text("kvatlas.worker", answers.worker()),
                        prefill.as_ref().and_then(|it| text("kvatlas.prefill_worker", it.worker())),
                        text("kvatlas.knowledge", <&str>::from(answers.knowledge)),
                        count("kvatlas.predicted_cached_tokens", answers.predicted_hit()),
                        count(
                            "kvatlas.available_cached_tokens",
                            prefill.as_ref().unwrap_or(answers).decision.available_tokens,
                        ),
                    ]
                }),
                Err(error) => span.fail(if error.is_of_queue() { "overloaded" } else { "no_worker" }),
            }
        }
        decided
    }
}

#[doc(hidden)]
impl Leg {
    /// The span lasts as long as the leg.
    #[inline]
    pub fn begin_attempt(&mut self, parent: &Parent, route: Route) {
        if !parent.is_on() {
            return;
        }
        let operation = match route {
            Route::Chat | Route::Messages | Route::Responses => Some("chat"),
            Route::Completions | Route::Generate => Some("text_completion"),
            Route::OtherGeneration => Some("generate_content"),
            Route::CountTokens | Route::Auxiliary | Route::Other => None,
        };
        // The name that a client gave may be any text.
        let model = self.decision.stream.model();
        self.span = parent.call(format!("{} {model}", operation.unwrap_or("request")));
        self.span.record(|| {
            let address = self.decision.profile.address;
            [
                operation.and_then(|it| text("gen_ai.operation.name", it)),
                self.identity()
                    .engine
                    .and_then(|it| text("gen_ai.provider.name", format!("{it:?}").to_lowercase())),
                text("gen_ai.request.model", model),
                address.and_then(|it| text("server.address", it.ip().to_string())),
                address.and_then(|it| count("server.port", it.port())),
                text("kvatlas.worker", self.worker()),
                count("kvatlas.rank", self.decision.stream.rank()),
                count("kvatlas.predicted_cached_tokens", self.predicted_hit()),
            ]
        });
    }

    pub(crate) fn record_first_token(&self) {
        let seconds = || self.decision.booked.elapsed().as_secs_f64();
        self.span.record(|| [Some(KeyValue::new("gen_ai.response.time_to_first_chunk", seconds()))]);
    }

    pub(crate) fn record_usage(&self, Lengths { prompt_tokens, cached_tokens, output_tokens }: Lengths) {
        self.span.record(|| {
            [
                prompt_tokens.and_then(|it| count("gen_ai.usage.input_tokens", it)),
                cached_tokens.and_then(|it| count("gen_ai.usage.cache_read.input_tokens", it)),
                output_tokens.and_then(|it| count("gen_ai.usage.output_tokens", it)),
            ]
        });
    }
}
