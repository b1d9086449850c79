//! A client's request, parsed once for all that is done with it.

use std::sync::Arc;

use kvatlas_dispatcher::registry::{DispatchError, Registry};
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::trace::Parent;
use kvatlas_dispatcher::{Leg, Ticket};
use kvatlas_engines::scope::Scope;
use kvatlas_fleet::{Prompt, Stream};
use kvatlas_route::{Demand, FlowKey, Profile, Purpose, Role, RouteError};
use kvatlas_wire::{Members, Route};

use crate::memory::{READ_BUFFER_BYTES, REQUEST_BYTES, Share};

#[derive(Default)]
pub(crate) struct ParsedRequest {
    /// By which its fields are read. It is `Other` for a body that cannot be.
    pub(crate) route: Route,
    /// As the worker is to get them.
    pub(crate) members: Members,
    /// Why the body cannot be read.
    pub(crate) unreadable: Option<String>,
    /// The model as the client named it. Empty if it did not.
    pub(crate) name: String,
    /// The base model, or that name if it is unknown. With an empty one, any model's worker will do.
    pub(crate) model: String,
    pub(crate) scope: Scope,
    pub(crate) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(crate) has_ids: bool,
    /// The worker that has the stored response which it names.
    pub(crate) holder: Option<String>,
    pub(crate) flow: FlowKey,
    /// It has a prompt to compute, whether or not that can be read.
    pub(crate) generates: bool,
    /// The request's own.
    pub(crate) span: Parent,
    /// For [`ParsedRequest::own_bytes`].
    pub(crate) share: Option<Share>,
}

impl ParsedRequest {
    /// What it holds besides the client's body. Any field of a body that was changed may be a copy.
    pub(crate) fn own_bytes(&self) -> usize {
        let fields = self.members.entries().filter(|_| self.members.is_changed());
        size_of_val(&self.prompt.ids[..]) + fields.map(|(_, json)| json.len()).sum::<usize>()
    }

    /// All that it holds while it is queued.
    pub(crate) fn waiting_bytes(&self) -> usize {
        let body = self.members.body_bytes();
        REQUEST_BYTES + body + body.min(READ_BUFFER_BYTES) + self.own_bytes()
    }

    /// Books workers for the client's prompt, or for other ids in its scope.
    pub(crate) fn dispatch(
        &self,
        registry: &Arc<Registry>,
        other_ids: Option<&[u32]>,
        given: Demand,
    ) -> Result<Ticket, DispatchError> {
        let tokens = other_ids.unwrap_or(&self.prompt.ids);
        let prompt = self.with_tokens(tokens);
        let admits = |stream: &Stream, profile: &Profile| {
            let suits = match profile.role {
                Role::Prefill => self.route.has_prompt(),
                _ => self.holder.as_ref().is_none_or(|holder| holder == stream.worker()),
            };
            suits && given.admits.is_none_or(|admits| admits(stream, profile))
        };
        let mut demand = given;
        demand.flow = Some(&self.flow);
        demand.wait = given.wait.filter(|_| self.generates);
        demand.hides_first_token |= self.members.get("stream") != Some(true);
        demand.name = Some(&*self.name).filter(|it| !it.is_empty());
        if self.holder.is_some() || !self.route.has_prompt() {
            demand.admits = Some(&admits);
        }
        demand.unscored_tokens += tokens.len() - prompt.tokens.len();
        demand.unscored_tokens += if other_ids.is_none() { self.prompt.unscored_tokens } else { 0 };
        // Media may keep a request from being scored, but not from the cache.
        demand.content =
            self.prompt.content.as_ref().filter(|_| !self.scope.is_uncached || self.prompt.has_media);
        demand.doubts_ids = self.prompt.is_doubted;
        demand.purpose = match demand.purpose {
            _ if !self.route.has_prompt() => Purpose::Uncounted,
            Purpose::Serve if self.route.needs_one_worker(&self.members) => Purpose::ServeBatch,
            purpose => purpose,
        };
        // Warming comes after the request has ended.
        let span = if demand.purpose == Purpose::Warm { &Parent::default() } else { &self.span };
        let mut ticket = span.deciding(|| match self.model.is_empty() {
            false => registry.dispatch(&self.model, prompt, demand),
            true => dispatch_to_any_model(registry, demand),
        })?;
        ticket.legs().for_each(|leg| leg.begin_attempt(span, self.route));
        if other_ids.is_some() || self.prompt.shortfall.is_some() || demand.purpose == Purpose::Uncounted {
            ticket.legs().for_each(Leg::expect_more);
        }
        let is_plain = other_ids.is_none() && demand.purpose == Purpose::Serve && !self.scope.is_uncached;
        ticket.answers.length_check = self.prompt.check.filter(|_| is_plain);
        Ok(ticket)
    }

    /// What can hit of these tokens.
    pub(crate) fn with_tokens<'a>(&'a self, tokens: &'a [u32]) -> Prompt<'a> {
        let Scope { adapter, salt, is_uncached } = &self.scope;
        let (tokens, media) =
            if *is_uncached { Default::default() } else { (tokens, &self.prompt.media[..]) };
        let media = &media[..media.partition_point(|item| (item.offset as usize) < tokens.len())];
        Prompt::new(tokens, adapter.as_deref(), salt.as_deref(), media)
    }
}

fn dispatch_to_any_model(registry: &Arc<Registry>, demand: Demand) -> Result<Ticket, DispatchError> {
    let mut models = registry.fleet.models();
    fastrand::shuffle(&mut models);
    let or_next = |booked: Result<_, _>, model: &String| {
        booked.or_else(|error: DispatchError| match error.is_of_queue() {
            true => Err(error),
            false => registry.dispatch(model, Prompt::default(), demand),
        })
    };
    models.iter().fold(Err(RouteError::NoCandidate.into()), or_next)
}
