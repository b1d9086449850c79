//! SGLang's own route.

use serde::Deserialize;
use serde_json::Value;

use super::Schema;
use crate::answer::{Reading, Step};
use crate::{Failure, Usage};

pub(super) struct Generate;

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    meta_info: MetaInfo,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct MetaInfo {
    finish_reason: Option<serde::de::IgnoredAny>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    completion_tokens: Option<usize>,
}

impl Schema for Generate {
    fn paths(&self) -> &'static [&'static str] {
        &["/generate"]
    }

    fn ids_field(&self) -> Option<&'static str> {
        Some("input_ids")
    }

    fn text_field(&self) -> Option<&'static str> {
        Some("text")
    }

    fn rank_field(&self) -> Option<&'static str> {
        Some("routed_dp_rank")
    }

    fn read(&self, json: &[u8]) -> Option<Reading> {
        let Answer { meta_info: info, error } = serde_json::from_slice(json).ok()?;
        let step = match (error, info.finish_reason) {
            (Some(error), _) => Step::Error(Failure::of_error(&error)),
            (None, Some(_)) => Step::Finish,
            (None, None) => Step::Output,
        };
        let usage = info
            .prompt_tokens
            .map(|_| Usage::new(info.prompt_tokens, info.cached_tokens, info.completion_tokens));
        Some(Reading { step, usage, stored_id: None })
    }
}
