//! A client's request, parsed once for all that is done with it.

use std::sync::Arc;

use bytes::Bytes;
use kvatlas_dispatcher::registry::{DispatchError, Registry};
use kvatlas_dispatcher::{Leg, Ticket};
use kvatlas_engines::scope::{Scope, ScopeFields, salt_for_extra_key};
use kvatlas_engines::{Quirks, steering};
use kvatlas_fleet::Prompt;
use kvatlas_prompt::Tokenized;
use kvatlas_route::{Demand, Purpose};
use kvatlas_wire::{Members, Route};

use crate::body::{check_tokens, unreadable};
use crate::error::{ApiError, Code};

#[derive(Default)]
pub(crate) struct ParsedRequest {
    /// As the worker is to get them.
    pub(crate) members: Members,
    /// The base model, if the request's name for it is known. Empty if it names none.
    pub(crate) model: String,
    pub(crate) scope: Scope,
    pub(crate) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(crate) has_ids: bool,
    /// It has several prompts or choices.
    pub(crate) is_batch: bool,
}

impl ParsedRequest {
    /// Drops what would steer a worker. A text is left for [`ParsedRequest::tokenize`].
    pub(crate) fn read(body: Bytes, route: Option<Route>, registry: &Registry) -> Result<Self, ApiError> {
        let mut ids = Vec::new();
        let members = match route.and_then(Route::ids_field) {
            Some(field) => Members::parse_with_ids(body, field, &mut ids),
            None => Members::parse(body),
        };
        check_tokens("prompt", ids.len())?;
        let members = members.map_err(unreadable)?;
        let mut members = steering::screen(&members, route).unwrap_or(members);
        let named = members
            .try_get::<String>("model")
            .map(|it| it.filter(|it| !it.is_empty()).or_else(|| registry.only_model()));
        let named = named.ok().flatten().unwrap_or_default();
        let presumed =
            || registry.presumed_base_of(&named).filter(|_| !named.is_empty()).map(|only| (only, true));
        let (model, is_adapter) =
            registry.fleet.resolve(&named).ok().or_else(presumed).unwrap_or((named.clone(), false));
        // Other engines ignore the key.
        let may_read_key = || {
            model.is_empty() || registry.engines_of(&model).iter().any(|&it| Quirks::of(it).reads_extra_key)
        };
        if let Some(salt) = salt_for_extra_key(&members).filter(|_| may_read_key()) {
            members = members.rewrite(|_| false, &[("cache_salt", salt)]);
        }
        let fields = ScopeFields { members: &members, route, named_adapter: is_adapter.then_some(&named) };
        Ok(Self {
            scope: fields.scope(|| registry.engines_of(&model)),
            model,
            has_ids: !ids.is_empty(),
            is_batch: route.is_some_and(|route| route.is_batch(&members)),
            prompt: Tokenized { ids, ..Tokenized::default() },
            members,
        })
    }

    pub(crate) async fn tokenize(&mut self, route: Route, registry: &Registry) -> Result<(), ApiError> {
        if self.model.is_empty() {
            return Err(Code::InvalidRequest.with("`model` is missing, or is not a string"));
        }
        if !self.has_ids {
            let base = registry
                .fleet
                .base_model(&self.model)
                .map_err(|error| ApiError::of_model(error, registry))?;
            self.prompt = Box::pin(registry.tokenize(&base, route, self.members.clone(), None)).await;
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
