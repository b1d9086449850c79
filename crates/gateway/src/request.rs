//! What routing needs to know of an OpenAI request.

use std::sync::Arc;

use bytes::Bytes;
use kvatlas_dispatcher::dispatch::{DispatchError, Ticket};
use kvatlas_dispatcher::leg::Leg;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::text::Text;
use kvatlas_engines::scope::{Scope, ScopeFields, salt_for_extra_key};
use kvatlas_engines::{Quirks, steering};
use kvatlas_fleet::Prompt;
use kvatlas_openai::{Members, Operation};
use kvatlas_prompt::{Form, Tokenized};
use kvatlas_route::{Demand, Purpose};

use crate::body::{MAX_TOKENS, check_tokens, parse_object};
use crate::error::{ApiError, Code};
use crate::token_json;

#[derive(Default)]
pub(crate) struct ParsedRequest {
    /// The base model, if the request's name for it is known.
    pub(crate) model: String,
    pub(crate) scope: Scope,
    pub(crate) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(crate) has_ids: bool,
    /// It has several prompts or choices.
    pub(crate) is_batch: bool,
}

/// A client's body that is a JSON object.
pub(crate) struct Screened {
    /// What the worker must get in its place.
    pub(crate) body: Option<Vec<u8>>,
    /// A text is left for [`ParsedRequest::tokenize`].
    pub(crate) parsed: Result<ParsedRequest, ApiError>,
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
        let may_read_key = |parsed: ParsedRequest| {
            registry.engines_of(&parsed.model).iter().any(|it| Quirks::of(*it).reads_extra_key)
        };
        let salt = salt_for_extra_key(&members)
            .filter(|_| ParsedRequest::of(&members, None, operation, registry).map_or(true, may_read_key));
        if salt.is_none() && steering::screen(&members, operation).is_none() {
            return Ok(Self { body: None, parsed: ParsedRequest::of(&members, ids, operation, registry) });
        }
        let salted = parse_object::<Members>(body)?
            .rewrite(|_| false, salt.map(|salt| ("cache_salt", salt)).as_slice());
        let body = steering::screen(&parse_object(&salted)?, operation).map_or(salted, String::into_bytes);
        let parsed = ParsedRequest::of(&parse_object(&body)?, ids, operation, registry);
        Ok(Self { body: Some(body), parsed })
    }
}

impl ParsedRequest {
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
        let presumed =
            || registry.presumed_base_of(&named).map_or_else(|| (named.clone(), false), |only| (only, true));
        let (model, is_adapter) = registry.fleet.resolve(&named).unwrap_or_else(|_| presumed());
        let fields = ScopeFields { members, operation, named_adapter: is_adapter.then_some(&named) };
        Ok(Self {
            scope: fields.scope(|| registry.engines_of(&model)),
            model,
            has_ids: ids.is_some(),
            is_batch: !members.is_single(),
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

    /// Books workers for the client's prompt, or for other ids in its scope.
    pub(crate) fn dispatch(
        &self,
        registry: &Arc<Registry>,
        other_ids: Option<&[u32]>,
        mut demand: Demand,
    ) -> Result<Ticket, DispatchError> {
        let tokens = other_ids.unwrap_or(&self.prompt.ids);
        let prompt = self.with_tokens(tokens);
        demand.unscored_tokens += tokens.len() - prompt.tokens.len();
        demand.unscored_tokens += if other_ids.is_none() { self.prompt.unscored_tokens } else { 0 };
        if self.is_batch && demand.purpose == Purpose::Serve {
            demand.purpose = Purpose::ServeBatch;
        }
        let mut ticket = registry.dispatch(&self.model, prompt, demand)?;
        if other_ids.is_some() || self.prompt.shortfall.is_some() || demand.purpose == Purpose::Uncounted {
            ticket.legs().for_each(Leg::expect_more);
        }
        Ok(ticket)
    }

    /// What can hit of these tokens.
    pub(crate) fn with_tokens<'a>(&'a self, tokens: &'a [u32]) -> Prompt<'a> {
        let Scope { adapter, salt, is_uncached } = &self.scope;
        Prompt::new(if *is_uncached { &[] } else { tokens }, adapter.as_deref(), salt.as_deref(), &[])
    }
}
