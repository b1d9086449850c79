//! Which of an engine's cached blocks a request can use. Each engine reads other fields for that.

use kvatlas_openai::{Members, Operation};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Engine;

/// Without one of these, or an adapter's name as its model, a request means the same to every engine.
const FIELDS: [&str; 10] = [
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
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    pub(crate) adapter: Option<String>,
    pub(crate) salt: Option<String>,
    /// It reads no cache, or runs on other ids than the ones that we have.
    pub(crate) is_uncached: bool,
}

/// A request, and the adapter that its `model` names.
pub(crate) struct Asking<'a> {
    pub(crate) members: &'a Members<'a>,
    pub(crate) operation: Option<Operation>,
    pub(crate) named_adapter: Option<&'a str>,
}

impl Asking<'_> {
    /// Where a model's engines would read it differently, nothing can be promised.
    pub(crate) fn scope<E: IntoIterator<Item = Option<Engine>>>(&self, engines: impl FnOnce() -> E) -> Scope {
        if self.named_adapter.is_none() && !self.members.names().any(|name| FIELDS.contains(&name)) {
            return self.scope_on(None);
        }
        let agreed = |one: Scope, other| if one == other { one } else { Scope { is_uncached: true, ..one } };
        let scopes = engines().into_iter().map(|engine| self.scope_on(engine));
        scopes.reduce(agreed).unwrap_or_else(|| self.scope_on(None))
    }

    /// An unknown engine is taken to heed every field.
    fn scope_on(&self, engine: Option<Engine>) -> Scope {
        let (members, may_be) = (self.members, |kind| engine.is_none_or(|engine| engine == kind));
        let has = |field| members.raw(field).is_some();
        let is_on = |field| members.raw(field).is_some_and(|json| json != "false");
        let text = |field| members.get::<String>(field).filter(|text| !text.is_empty());
        // SGLang takes a list of these for a batch.
        let is_list = |field| members.raw(field).is_some_and(|json| !json.starts_with('"'));
        let is_chat = self.operation == Some(Operation::Chat);
        // Logprobs of the prompt need all of it computed. A chat's `echo` implies them.
        let on_vllm = || {
            has("prompt_logprobs")
                || (is_on("echo") && (is_chat || has("logprobs")))
                || has("prompt_embeds")
                || has("truncate_prompt_tokens")
                || text("suffix").is_some()
                || !members.small("vllm_xargs")["prefix_lm_len"].is_null()
        };
        let on_sglang = || {
            (is_on("echo") && !is_chat && has("logprobs")) || has("session_params") || is_list("lora_path")
        };
        let on_trtllm = || has("truncate_prompt_tokens") || is_on("return_context_logits");
        let adapter = [
            may_be(Engine::Sglang).then(|| text("lora_path")).flatten(),
            // Its events name no adapter, so the name only keeps the adapter's requests together.
            members
                .raw("lora_request")
                .filter(|_| may_be(Engine::Trtllm))
                .map(|_| format!("lora_request {}", members.small("lora_request")["lora_name"])),
            // The other engines run the base model under such a name.
            self.named_adapter.filter(|_| may_be(Engine::Vllm)).map(str::to_owned),
        ];
        let mut adapters = adapter.into_iter().flatten();
        let adapter = adapters.next();
        Scope {
            is_uncached: is_list("cache_salt")
                || adapters.any(|other| Some(other) != adapter)
                || (may_be(Engine::Vllm) && on_vllm())
                || (may_be(Engine::Sglang) && on_sglang())
                || (may_be(Engine::Trtllm) && on_trtllm()),
            adapter,
            salt: text("cache_salt"),
        }
    }
}

/// SGLang keeps a cache for each `extra_key`, but announces its blocks as plain ones, which would
/// raise everybody's scores. A salt that stands for the key makes them show, and splits nothing further.
pub(crate) fn salt_for_extra_key(members: &Members) -> Option<Value> {
    let key = Some(members.small("extra_key")).filter(|key| !key.is_null() && key != "")?;
    // A value that is too long to be parsed is told apart by its bytes.
    let whole = |field, value: Value| if value == true { members.raw(field).into() } else { value };
    let both = json!([whole("extra_key", key), whole("cache_salt", members.small("cache_salt"))]);
    Some(hex::encode(Sha256::digest(both.to_string())).into())
}
