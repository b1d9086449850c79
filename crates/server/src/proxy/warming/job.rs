//! Warming one turn, in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kvatlas_fleet::{Scores, Stream};
use kvatlas_openai::{Operation, Turn};
use kvatlas_prompt::{Form, Tokenized};
use kvatlas_route::{Ask, Profile, Role};
use serde_json::json;
use tokio::time::sleep;

use super::Skip;
use crate::leg::Leg;
use crate::proxy::asked::Asked;
use crate::proxy::sending::Outgoing;
use crate::proxy::transfer::trtllm;
use crate::proxy::{Proxy, WarmBy};
use crate::spec::Engine;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_PATIENCE: Duration = Duration::from_secs(10);
const EVENT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Job {
    pub(super) proxy: Arc<Proxy>,
    pub(super) asked: Arc<Asked>,
    pub(super) way: WarmBy,
    pub(super) turn: Turn,
    /// The decode worker.
    pub(super) source: Arc<Stream>,
    pub(super) source_profile: Arc<Profile>,
    /// The worker that prefilled the turn, if one did. It has the longest hit for the next.
    pub(super) prefill: Option<String>,
}

impl Job {
    pub(super) async fn run(&self) -> Result<(), Skip> {
        if self.asked.gist.scope.is_uncached {
            return Err(Skip::Unsupported);
        }
        let (request, next) = self.next_prompt().await?;
        let ids = match self.way {
            WarmBy::Request => &next.ids,
            WarmBy::Transfer => self.held_by_source(&next).await?,
        };
        let mut leg = self.book_when_idle(ids, next.unscored_tokens).await?;
        let outgoing = match self.way {
            WarmBy::Request
                if leg.identity.engine == Some(Engine::Sglang) && !leg.identity.prefill_answers_alone =>
            {
                return Err(Skip::Unsupported);
            }
            WarmBy::Request => Outgoing::new(self.asked.operation, request),
            WarmBy::Transfer => self.transfer_request(&leg, ids)?,
        };
        let answered = async {
            let (head, reply) = leg.send(outgoing, &self.asked.headers).await.ok()?;
            reply.whole().await.ok().filter(|_| head.status.is_success())
        };
        if answered.await.is_none() {
            if let Some(source) =
                self.proxy.registry.get(self.source.worker()).filter(|_| self.way == WarmBy::Transfer)
            {
                source.doubt_identity();
            }
            return Err(Skip::Failed);
        }
        leg.note_first_token();
        Ok(())
    }

    /// A one-token request for it, and its ids as far as they are known.
    async fn next_prompt(&self) -> Result<(Bytes, Tokenized), Skip> {
        let (Self { asked, turn, .. }, text) = (self, &self.proxy.text);
        let tokenize = |form, body| text.tokenize(self.source.model(), form, body, text.settings.timeout);
        let members = asked.members().map_err(|_| Skip::NoReply)?;
        if asked.gist.has_ids {
            let reply = tokenize(
                Form::Text,
                json!({"prompt": turn.text(), "add_special_tokens": false}).to_string().into(),
            )
            .await;
            let ids = reply.shortfall.is_none().then_some(reply.ids).ok_or(Skip::NotTokenized)?;
            let request =
                turn.one_token_request(asked.operation, &members, Some(&ids)).ok_or(Skip::NoReply)?;
            return Ok((
                request.into(),
                Tokenized { ids: [&asked.gist.prompt.ids[..], &ids].concat(), ..Tokenized::default() },
            ));
        }
        let request =
            Bytes::from(turn.one_token_request(asked.operation, &members, None).ok_or(Skip::NoReply)?);
        Ok((
            request.clone(),
            tokenize(if asked.operation == Operation::Chat { Form::Chat } else { Form::Text }, request).await,
        ))
    }

    fn score<T>(&self, ids: &[u32], read: impl FnOnce(Scores) -> T) -> Result<T, Skip> {
        self.proxy
            .registry
            .fleet
            .score(&self.asked.gist.model, self.asked.gist.with_tokens(ids), read)
            .map_err(|_| Skip::NoWorker)
    }

    /// A transfer fails if one block is missing, so it asks only for what the source's events show.
    async fn held_by_source<'a>(&self, next: &'a Tokenized) -> Result<&'a [u32], Skip> {
        if next.shortfall.is_some() {
            return Err(Skip::NotTokenized);
        }
        let (began, mut before) = (Instant::now(), 0);
        loop {
            let of_source = |scores: Scores| {
                scores.rows.iter().find(|it| it.stream.id() == self.source.id()).map_or(0, |it| it.hit.gpu)
            };
            let held = self.score(&next.ids, of_source)?;
            if held > self.asked.gist.prompt.ids.len() && held == std::mem::replace(&mut before, held) {
                return Ok(&next.ids[..held]);
            }
            if began.elapsed() > EVENT_PATIENCE {
                return Err(Skip::NotAtSource);
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Real requests come first: it waits until the worker has none to prefill.
    async fn book_when_idle(&self, ids: &[u32], unscored_tokens: usize) -> Result<Leg, Skip> {
        let (registry, began) = (&self.proxy.registry, Instant::now());
        let admits = |stream: &Stream, profile: &Profile| {
            let is_partner = self.prefill.as_ref().map_or_else(
                || registry.router.may_pair(profile, &self.source_profile),
                |it| it == stream.worker(),
            );
            profile.role == Role::Prefill && profile.url.is_some() && profile.is_ready() && is_partner
        };
        let ask = || Ask { admits: Some(&admits), unscored_tokens, ..Ask::default() };
        loop {
            let booked =
                self.score(ids, |scores| registry.router.route_when_idle(&scores, ask(), Instant::now()))?;
            if let Some(decision) = booked.map_err(|_| Skip::NoWorker)? {
                let leg = Leg::new(registry, decision);
                let missing = ids.len() + unscored_tokens - leg.decision.cached_tokens;
                let block = leg.decision.stream.report().block_size.unwrap_or(1) as usize;
                return if missing < block { Err(Skip::AlreadyCached) } else { Ok(leg) };
            }
            if began.elapsed() > IDLE_PATIENCE {
                return Err(Skip::Busy);
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// TensorRT-LLM's context worker pulls the blocks from the source, as a generation worker would.
    fn transfer_request(&self, target: &Leg, ids: &[u32]) -> Result<Outgoing, Skip> {
        let source =
            self.proxy.registry.get(self.source.worker()).ok_or(Skip::NoWorker)?.identity_and_ranks().0;
        let state = source
            .transceiver_state
            .as_ref()
            .filter(|_| target.identity.takes_transfer_only)
            .ok_or(Skip::Unsupported)?;
        let params = json!({
            "request_type": "generation_only", "encoded_opaque_state": state, "disagg_request_id": trtllm::new_id(),
            "first_gen_tokens": [0], "transfer_only": true,
        });
        let signature = trtllm::signature(&self.proxy.settings, &params);
        let mut body = json!({"model": self.asked.gist.model, "prompt": ids, "max_tokens": 1, "stream": false, trtllm::PARAMS: params});
        if let Some(salt) = &self.asked.gist.scope.salt {
            body["cache_salt"] = salt.as_str().into();
        }
        Ok(Outgoing { signature, ..Outgoing::new(Operation::Completions, body.to_string()) })
    }
}
