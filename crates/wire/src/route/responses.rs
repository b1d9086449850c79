//! OpenAI's responses.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Route, Schema};
use crate::answer::{Reading, Refusal, Step};
use crate::{Failure, Members, Usage};

const MAX_ID_BYTES: usize = 256;

pub(super) struct Responses;

/// An event, or the response itself.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    r#type: Option<Cow<'a, str>>,
    #[serde(borrow)]
    response: Option<Box<Event<'a>>>,
    #[serde(borrow)]
    id: Option<Cow<'a, str>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

/// The id in `/v1/responses/ID` or `/v1/responses/ID/cancel`, after whatever prefix.
pub fn stored_response_in_path(path: &str) -> Option<&str> {
    let (_, rest) = path.rsplit_once("/v1/responses/")?;
    let id = rest.strip_suffix("/cancel").unwrap_or(rest);
    // Anything else could make the engine see another path.
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    Some(id).filter(|_| {
        is_plain && (1..=MAX_ID_BYTES).contains(&id.len()) && Route::at_end_of(path) == Route::Other
    })
}

impl Schema for Responses {
    fn paths(&self) -> &'static [&'static str] {
        &["/v1/responses"]
    }

    /// Only one worker has the stored response, and a request in the background is answered before its prefill.
    fn needs_one_worker(&self, request: &Members) -> bool {
        request.has("previous_response_id") || request.get("background") == Some(true)
    }

    fn read(&self, json: &[u8]) -> Option<Reading> {
        let mut event: Event = serde_json::from_slice(json).ok()?;
        let kind = event.r#type.take();
        let Event { id, usage, error, .. } = event.response.take().map_or(event, |response| *response);
        let step = match (error, kind.as_deref()) {
            (Some(error), _) => Step::Error(Failure::of_error(&error)),
            (None, Some("error" | "response.failed")) => {
                Step::Error(Failure::of_error(&serde_json::from_slice(json).ok()?))
            }
            (None, Some("response.created" | "response.queued" | "response.in_progress")) => Step::Preamble,
            (None, Some("response.completed" | "response.incomplete" | "response.cancelled")) => Step::Last,
            (None, _) => Step::Output,
        };
        Some(Reading {
            step,
            usage,
            stored_id: id.filter(|id| id.len() <= MAX_ID_BYTES).map(Cow::into_owned),
        })
    }

    /// OpenAI's client libraries raise an error only for an event with an `error` object.
    fn error_event(&self, refusal: Refusal, events: usize) -> (Option<&'static str>, Value) {
        let Refusal { code, message, .. } = refusal;
        let error = self.error_body(refusal)["error"].take();
        let event = json!({"type": "error", "sequence_number": events, "code": code, "message": message, "param": null, "error": error});
        (Some("error"), event)
    }
}
