//! The shapes that OpenAI's older routes share, and that the engines use for their own.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::answer::{Reading, Refusal, Step};
use crate::{Failure, Usage};

/// A whole answer, or one chunk of a stream.
#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    finish_reason: Option<Cow<'a, str>>,
}

pub(super) fn read(json: &[u8]) -> Option<Reading> {
    let Answer { choices, usage, error } = serde_json::from_slice(json).ok()?;
    let reason = choices.iter().flatten().find_map(|choice| choice.finish_reason.as_deref());
    let step = match (error, reason) {
        (Some(error), _) => Step::Error(Failure::of_error(&error)),
        (None, Some("error")) => Step::Error(Failure::of_finish_error()),
        (None, Some(_)) => Step::Finish,
        (None, None) => Step::Output,
    };
    Some(Reading { step, usage, stored_id: None })
}

pub(super) fn error_body(Refusal { code, message, .. }: Refusal) -> Value {
    json!({"error": {"code": code, "message": message}})
}
