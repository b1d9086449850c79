//! How engines turn a model's chats into a prompt.

use kvatlas_wire::Route;
use serde_json::Value;

use crate::chat::Object;
use crate::{Dialect, Request};

/// Engines ignore these models' templates.
const ARCHITECTURES_IN_CODE: [&str; 5] = ["DeepseekV32", "DeepseekV4", "KimiK3", "MoonshotKimia", "Inkling"];
const MISTRAL_TYPES: [&str; 5] = ["mistral", "ministral", "mixtral", "pixtral", "voxtral"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Template,
    /// By its template, with the keys of its tools sorted.
    Kimi,
    /// That of gpt-oss.
    Harmony,
    /// vLLM uses Mistral's own library, where the model comes in Mistral's own files.
    Mistral,
    InCode,
}

impl Format {
    /// `config` is the model's config.json.
    pub(crate) fn of(config: &Object, is_kimi: bool, has_mistral_files: impl FnOnce() -> bool) -> Self {
        let model_type = config.get("model_type").and_then(Value::as_str);
        let architecture = config.get("architectures").and_then(|it| it[0].as_str()).unwrap_or_default();
        let is_mistral = |name: &str| MISTRAL_TYPES.iter().any(|it| name.starts_with(it));
        match model_type {
            Some("gpt_oss") => Self::Harmony,
            _ if ARCHITECTURES_IN_CODE.iter().any(|it| architecture.starts_with(it)) => Self::InCode,
            _ if is_kimi => Self::Kimi,
            _ if model_type.is_none_or(is_mistral) && has_mistral_files() => Self::Mistral,
            _ => Self::Template,
        }
    }

    pub(crate) fn for_request(self, request: &Request) -> Self {
        match (self, request.dialect) {
            _ if request.route.text_field().is_some() => Self::Template,
            (Self::Mistral, Dialect::Sglang) => Self::Template,
            (Self::Harmony, Dialect::Sglang) if request.route != Route::Responses => Self::Template,
            _ => self,
        }
    }
}
