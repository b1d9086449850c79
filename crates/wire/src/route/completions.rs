//! OpenAI's completions.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Schema, extend_array};
use crate::resumable::setting;
use crate::{Members, Turn, is_list_of_prompts};

const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct Completions;

impl Schema for Completions {
    fn paths(&self) -> &'static [&'static str] {
        &["/v1/completions"]
    }

    fn ids_field(&self) -> Option<&'static str> {
        Some("prompt")
    }

    fn text_field(&self) -> Option<&'static str> {
        Some("prompt")
    }

    fn needs_one_worker(&self, request: &Members) -> bool {
        request.raw("prompt").is_some_and(is_list_of_prompts)
            && request.get::<[&RawValue; 1]>("prompt").is_none()
    }

    fn resumable_tokens(&self, request: &Members) -> Result<Option<usize>, &'static str> {
        if !request.has("prompt") || self.needs_one_worker(request) {
            return Err("prompt");
        }
        Ok(setting(request, "max_tokens")?.or(Some(DEFAULT_MAX_TOKENS)))
    }

    fn continuing_from(&self, ids: &[u32]) -> Option<(&'static str, Value)> {
        Some(("prompt", json!(ids)))
    }

    fn with_reply(
        &self,
        request: &Members,
        turn: &Turn,
        ids: Option<&[u32]>,
    ) -> Option<(&'static str, String)> {
        let json = match ids {
            Some(ids) => {
                extend_array(request.raw("prompt").filter(|it| !is_list_of_prompts(it))?, &json!(ids))?
            }
            None => Value::from(request.get::<String>("prompt")? + &turn.text).to_string(),
        };
        Some(("prompt", json))
    }
}
