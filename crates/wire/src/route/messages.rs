//! Anthropic's messages.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Schema;
use crate::answer::{Reading, Refusal, Step};
use crate::{Failure, Usage};

pub(super) struct Messages(pub(super) &'static [&'static str]);

/// An event, or a whole message.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    r#type: Option<Cow<'a, str>>,
    message: Option<Message>,
    usage: Option<Counts>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Message {
    usage: Option<Counts>,
}

/// The prompt is the sum of the first three.
#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    output_tokens: Option<usize>,
}

impl Counts {
    fn usage(self) -> Option<Usage> {
        let parts =
            [Some(self.input_tokens?), self.cache_read_input_tokens, self.cache_creation_input_tokens];
        let prompt_tokens: usize = parts.into_iter().flatten().map(|count| count as usize).sum();
        // An engine that does not know the count yet says 0.
        (prompt_tokens > 0).then(|| {
            Usage::new(
                Some(prompt_tokens),
                self.cache_read_input_tokens.map(|it| it as usize),
                self.output_tokens,
            )
        })
    }
}

impl Schema for Messages {
    fn paths(&self) -> &'static [&'static str] {
        self.0
    }

    fn read(&self, json: &[u8]) -> Option<Reading> {
        let Event { r#type, message, usage, error } = serde_json::from_slice(json).ok()?;
        let step = match (error, r#type.as_deref()) {
            (Some(error), _) => Step::Error(Failure::of_error(&error)),
            (None, Some("message_start" | "ping")) => Step::Preamble,
            (None, Some("message_delta")) => Step::Finish,
            (None, Some("message_stop")) => Step::Last,
            (None, _) => Step::Output,
        };
        // The count of the output with which a stream begins is not the reply's.
        let at_start = message.and_then(|it| it.usage).map(|it| Counts { output_tokens: None, ..it });
        let usage = usage.or(at_start).and_then(Counts::usage);
        Some(Reading { step, usage, stored_id: None })
    }

    fn error_body(&self, Refusal { status, code, message }: Refusal) -> Value {
        let kind = match status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            504 => "timeout_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "code": code, "message": message}})
    }

    fn error_event(&self, refusal: Refusal, _: usize) -> (Option<&'static str>, Value) {
        (Some("error"), self.error_body(refusal))
    }
}
