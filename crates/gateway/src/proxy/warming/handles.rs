//! The replies that vLLM's decode workers hold for the next turn, with bidirectional transfer.
//!
//! The engine goes by counts and never compares tokens. So a handle is used only for a prompt that
//! begins with the very ids that it covers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_engines::scope::Scope;
use kvatlas_route::{Contact, Profile};
use kvatlas_wire::Turn;
use serde_json::Value;

use super::Skip;
use crate::proxy::client::ClientRequest;

/// The engine keeps the blocks for 480 s.
const LIFETIME: Duration = Duration::from_secs(400);
const MAX_HANDLES: usize = 4096;
const MAX_TOKENS: usize = 16 << 20;

pub(super) struct Handle {
    model: String,
    scope: Scope,
    tokens: Vec<u32>,
    params: Value,
    worker: String,
    profile: Arc<Profile>,
    incarnation: u64,
    kept: Instant,
}

#[derive(Default)]
pub(super) struct Handles {
    oldest_first: VecDeque<Handle>,
    tokens: usize,
}

impl Handles {
    pub(super) fn keep(&mut self, request: &ClientRequest, mut turn: Turn, decode: &Leg) -> Result<(), Skip> {
        let params = turn.handle().ok_or(Skip::Unsupported)?;
        let mut tokens = turn.ids;
        // The last token has no KV.
        let covered =
            params["remote_num_tokens"].as_u64().map_or(tokens.len().saturating_sub(1), |it| it as usize);
        if request.parsed.prompt.shortfall.is_some()
            || request.parsed.scope.is_uncached
            || !tokens.starts_with(&request.parsed.prompt.ids)
            || !(1..=tokens.len()).contains(&covered)
        {
            return Err(Skip::NotTokenized);
        }
        tokens.truncate(covered);
        self.tokens += covered;
        self.oldest_first.push_back(Handle {
            model: request.parsed.model.clone(),
            scope: request.parsed.scope.clone(),
            tokens,
            params,
            worker: decode.worker().into(),
            profile: decode.decision.profile.clone(),
            incarnation: decode.identity().incarnation,
            kept: Instant::now(),
        });
        self.trim();
        Ok(())
    }

    fn trim(&mut self) {
        while let Some(oldest) = self.oldest_first.front()
            && (self.oldest_first.len() > MAX_HANDLES
                || self.tokens > MAX_TOKENS
                || oldest.kept.elapsed() > LIFETIME)
        {
            self.tokens -= oldest.tokens.len();
            self.oldest_first.pop_front();
        }
    }

    pub(super) fn take(&mut self, request: &ClientRequest) -> Option<Handle> {
        self.trim();
        let ids = &request.parsed.prompt.ids;
        let is_extended = |Handle { model, scope, tokens, .. }: &Handle| {
            // Chats share their starts, so the end tells them apart sooner.
            ids.len() > tokens.len()
                && ids.get(tokens.len() - 1) == tokens.last()
                && (model, scope) == (&request.parsed.model, &request.parsed.scope)
                && ids.starts_with(tokens)
        };
        let handle = self.oldest_first.remove(self.oldest_first.iter().rposition(is_extended)?)?;
        self.tokens -= handle.tokens.len();
        Some(handle)
    }
}

impl Handle {
    /// `None` if its worker is unwell, has restarted or left, or cannot be paired with this one.
    pub(super) fn into_params_for(self, prefill: &Leg, registry: &Registry) -> Option<Value> {
        let worker = registry.get(&self.worker).filter(|it| it.contact() == Contact::Answering)?;
        let is_there = worker.identity_and_ranks().0.incarnation == self.incarnation;
        (is_there && self.profile.compat.admits(&prefill.decision.profile.compat)).then_some(self.params)
    }
}
