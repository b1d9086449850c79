//! What routing needs to know of an OpenAI request.

use bytes::Bytes;
use kvatlas_fleet::Prompt;
use kvatlas_openai::{Members, Operation};
use kvatlas_prompt::{Form, Tokenized};

use crate::body::{MAX_TOKENS, check_tokens, parse_object};
use crate::error::{ApiError, Code};
use crate::registry::Registry;
use crate::text::Text;
use crate::token_json;

#[derive(Default)]
pub(crate) struct Gist {
    pub(crate) model: String,
    pub(crate) adapter: Option<String>,
    pub(crate) salt: Option<String>,
    pub(crate) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(crate) has_ids: bool,
}

impl Gist {
    /// A text is left for [`Gist::tokenize`]. `inspect` sees the other fields.
    pub(crate) fn parse(
        body: &[u8],
        operation: Option<Operation>,
        registry: &Registry,
        inspect: impl FnOnce(&Members),
    ) -> Result<Self, ApiError> {
        let mut ids = Vec::new();
        let without_ids = (operation == Some(Operation::Completions))
            .then(|| token_json::extract(body, br#""prompt""#, &mut ids, MAX_TOKENS))
            .flatten();
        check_tokens("prompt", ids.len())?;
        let members: Members = parse_object(without_ids.as_deref().unwrap_or(body))?;
        inspect(&members);
        let model = match members.raw("model").map(|_| members.get("model")) {
            Some(model) => model.ok_or_else(|| Code::InvalidRequest.with("`model` must be a string"))?,
            None => registry.only_model().ok_or_else(|| Code::InvalidRequest.with("`model` is missing"))?,
        };
        let name = |field| members.get(field).filter(|name: &String| !name.is_empty());
        let has_ids = without_ids.is_some();
        Ok(Self {
            model,
            adapter: name("lora_path"),
            salt: name("cache_salt"),
            prompt: Tokenized { ids: if has_ids { ids } else { Vec::new() }, ..Tokenized::default() },
            has_ids,
        })
    }

    pub(crate) async fn tokenize(
        &mut self,
        body: &Bytes,
        operation: Operation,
        registry: &Registry,
        text: &Text,
    ) -> Result<(), ApiError> {
        if !self.has_ids {
            let base = registry
                .fleet
                .base_model(&self.model)
                .map_err(|error| ApiError::of_model(error, registry))?;
            let form = if operation == Operation::Chat { Form::Chat } else { Form::Text };
            self.prompt = Box::pin(text.tokenize(&base, form, body.clone(), text.settings.timeout)).await;
        }
        Ok(())
    }

    pub(crate) fn with_tokens<'a>(&'a self, tokens: &'a [u32]) -> Prompt<'a> {
        Prompt::new(tokens, self.adapter.as_deref(), self.salt.as_deref(), &[])
    }
}
