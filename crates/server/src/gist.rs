//! What routing needs to know of an OpenAI request.

use bytes::Bytes;
use kvatlas_fleet::Prompt;
use kvatlas_openai::{Members, Operation};
use kvatlas_prompt::{Form, Tokenized};

use crate::body::{MAX_TOKENS, check_tokens, parse_object};
use crate::error::{ApiError, Code};
use crate::registry::Registry;
use crate::scope::{Asking, Scope, salt_for_extra_key};
use crate::text::Text;
use crate::{Engine, steering, token_json};

#[derive(Default)]
pub(crate) struct Gist {
    /// The base model, if the request's name for it is known.
    pub(crate) model: String,
    pub(crate) scope: Scope,
    pub(crate) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(crate) has_ids: bool,
}

/// A client's body that is a JSON object.
pub(crate) struct Screened {
    /// What the worker must get in its place.
    pub(crate) body: Option<Vec<u8>>,
    /// A text is left for [`Gist::tokenize`].
    pub(crate) gist: Result<Gist, ApiError>,
}

impl Screened {
    pub(crate) fn read(
        body: &[u8],
        operation: Option<Operation>,
        registry: &Registry,
    ) -> Result<Self, ApiError> {
        let mut ids = Vec::new();
        let without_ids = (operation == Some(Operation::Completions))
            .then(|| token_json::extract(body, br#""prompt""#, &mut ids, MAX_TOKENS))
            .flatten();
        check_tokens("prompt", ids.len())?;
        let members: Members = parse_object(without_ids.as_deref().unwrap_or(body))?;
        let ids = without_ids.is_some().then_some(ids);
        // Other engines ignore the key.
        let may_be_sglang = |gist: Gist| {
            registry.engines_of(&gist.model).iter().any(|it| it.is_none_or(|it| it == Engine::Sglang))
        };
        let salt = salt_for_extra_key(&members)
            .filter(|_| Gist::of(&members, None, operation, registry).map_or(true, may_be_sglang));
        if salt.is_none() && steering::screen(&members, operation).is_none() {
            return Ok(Self { body: None, gist: Gist::of(&members, ids, operation, registry) });
        }
        let salted = parse_object::<Members>(body)?
            .rewrite(|_| false, salt.map(|salt| ("cache_salt", salt)).as_slice());
        let body = steering::screen(&parse_object(&salted)?, operation).map_or(salted, String::into_bytes);
        let gist = Gist::of(&parse_object(&body)?, ids, operation, registry);
        Ok(Self { body: Some(body), gist })
    }
}

impl Gist {
    fn of(
        members: &Members,
        ids: Option<Vec<u32>>,
        operation: Option<Operation>,
        registry: &Registry,
    ) -> Result<Self, ApiError> {
        let named: String = match members.raw("model").map(|_| members.get("model")) {
            Some(model) => model.ok_or_else(|| Code::InvalidRequest.with("`model` must be a string"))?,
            None => registry.only_model().ok_or_else(|| Code::InvalidRequest.with("`model` is missing"))?,
        };
        let (model, is_adapter) = registry.fleet.resolve(&named).unwrap_or_else(|_| (named.clone(), false));
        let asking = Asking { members, operation, named_adapter: is_adapter.then_some(&named) };
        Ok(Self {
            scope: asking.scope(|| registry.engines_of(&model)),
            model,
            has_ids: ids.is_some(),
            prompt: Tokenized { ids: ids.unwrap_or_default(), ..Tokenized::default() },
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

    /// What can hit of these tokens.
    pub(crate) fn with_tokens<'a>(&'a self, tokens: &'a [u32]) -> Prompt<'a> {
        let Scope { adapter, salt, is_uncached } = &self.scope;
        Prompt::new(if *is_uncached { &[] } else { tokens }, adapter.as_deref(), salt.as_deref(), &[])
    }
}
