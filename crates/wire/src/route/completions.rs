//! OpenAI's completions.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Schema, extend_array};
use crate::resumable::setting;
use crate::{Members, Turn};

const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct Completions;

impl Schema for Completions {
    fn path(&self) -> &'static str {
        "/v1/completions"
    }

    fn ids_field(&self) -> Option<&'static str> {
        Some("prompt")
    }

    fn has_several_prompts(&self, request: &Members) -> bool {
        let items = request.raw("prompt").and_then(|json| json.strip_prefix('['));
        items.is_some_and(|items| items.trim_start().starts_with(['[', '"']))
            && request.get::<[&RawValue; 1]>("prompt").is_none()
    }

    fn resumable_tokens(&self, request: &Members) -> Result<Option<usize>, &'static str> {
        if !request.has("prompt") || self.has_several_prompts(request) {
            return Err("prompt");
        }
        Ok(setting(request, "max_tokens")?.or(Some(DEFAULT_MAX_TOKENS)))
    }

    fn continuing_from(&self, ids: &[u32]) -> (&'static str, Value) {
        ("prompt", json!(ids))
    }

    fn with_reply(
        &self,
        request: &Members,
        turn: &Turn,
        ids: Option<&[u32]>,
    ) -> Option<(&'static str, String)> {
        let json = match ids {
            Some(ids) => extend_array(request.raw("prompt")?, &json!(ids))?,
            None => Value::from(request.get::<String>("prompt")? + &turn.text).to_string(),
        };
        Some(("prompt", json))
    }
}
