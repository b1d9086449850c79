//! Which of an engine's cached blocks a request can use. Each engine reads other fields for that.

use kvatlas_wire::{Members, Route};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Engine;

/// Without one of these, or an adapter's name as its model, a request means the same to every engine.
const FIELDS: [&str; 15] = [
    "lora_path",
    "lora_request",
    "prompt_logprobs",
    "echo",
    "prompt_embeds",
    "truncate_prompt_tokens",
    "suffix",
    "vllm_xargs",
    "session_params",
    "return_context_logits",
    "input_embeds",
    "image_data",
    "video_data",
    "audio_data",
    "return_logprob",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub adapter: Option<String>,
    pub salt: Option<String>,
    /// It reads no cache, or runs on other ids than the ones that we have.
    pub is_uncached: bool,
}

/// A request, and the adapter that its `model` names.
pub struct ScopeFields<'a> {
    pub members: &'a Members,
    pub route: Route,
    pub named_adapter: Option<&'a str>,
    /// The same, if `model` is read as `BASE:ADAPTER`.
    pub adapter_after_colon: Option<&'a str>,
}

impl ScopeFields<'_> {
    /// Where a model's engines would read it differently, nothing can be promised.
    pub fn scope<E: IntoIterator<Item = Option<Engine>>>(&self, engines: impl FnOnce() -> E) -> Scope {
        if self.named_adapter.is_none() && !self.members.entries().any(|(name, _)| FIELDS.contains(&name)) {
            return self.scope_on(None);
        }
        let agreed = |one: Scope, other| if one == other { one } else { Scope { is_uncached: true, ..one } };
        let scopes = engines().into_iter().map(|engine| self.scope_on(engine));
        scopes.reduce(agreed).unwrap_or_else(|| self.scope_on(None))
    }

    /// An unknown engine is taken to heed every field.
    fn scope_on(&self, engine: Option<Engine>) -> Scope {
        let mut adapters = Engine::candidates(engine).filter_map(|it| it.adapter_of(self));
        let adapter = adapters.next();
        Scope {
            is_uncached: self.is_list("cache_salt")
                || adapters.any(|other| Some(other) != adapter)
                || Engine::candidates(engine).any(|it| it.is_uncached(self)),
            adapter,
            salt: self.text("cache_salt"),
        }
    }

    pub(crate) fn is_on(&self, field: &str) -> bool {
        self.members.raw(field).is_some_and(|json| json != "false")
    }

    pub fn text(&self, field: &str) -> Option<String> {
        self.members.get(field).filter(|text: &String| !text.is_empty())
    }

    /// SGLang takes a list of some texts for a batch.
    pub(crate) fn is_list(&self, field: &str) -> bool {
        self.members.raw(field).is_some_and(|json| !json.starts_with('"'))
    }

    pub(crate) fn is_chat(&self) -> bool {
        self.route == Route::Chat
    }
}

/// SGLang keeps a cache for each `extra_key`, but announces its blocks as plain ones, which would
/// raise everybody's scores. A salt that stands for the key makes them show, and splits nothing further.
pub fn salt_for_extra_key(members: &Members) -> Option<Value> {
    let key = Some(members.small("extra_key")).filter(|key| !key.is_null() && key != "")?;
    // A value that is too long to be parsed is told apart by its bytes.
    let whole = |field, value: Value| if value == true { members.raw(field).into() } else { value };
    let both = json!([whole("extra_key", key), whole("cache_salt", members.small("cache_salt"))]);
    Some(hex::encode(Sha256::digest(both.to_string())).into())
}
