//! The shapes that OpenAI's older routes share, and that the engines use for their own.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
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

/// The keys of all that [`read`] looks for. Inside a string, their quotes would be escaped.
static KEYS: LazyLock<[Finder; 3]> =
    LazyLock::new(|| [r#""finish_reason""#, r#""usage""#, r#""error""#].map(Finder::new));

/// Nearly every chunk has only text, which is quicker to see than the chunk is to parse.
fn is_plain_output(json: &[u8]) -> bool {
    KEYS.iter().all(|key| {
        let mut rest = json;
        while let Some(at) = key.find(rest) {
            let Some(after) = rest[at + key.needle().len()..].strip_prefix(b":null") else { return false };
            rest = after;
        }
        true
    })
}

pub(super) fn read(json: &[u8]) -> Option<Reading> {
    if is_plain_output(json) {
        return Some(Reading { step: Step::Output, usage: None, stored_id: None });
    }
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
