//! Warming one turn, in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kvatlas_dispatcher::dispatch::{DispatchError, Ticket};
use kvatlas_dispatcher::leg::Leg;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_engines::trtllm;
use kvatlas_fleet::{Scores, Stream};
use kvatlas_openai::{Operation, Turn};
use kvatlas_prompt::{Form, Tokenized};
use kvatlas_route::{Demand, Profile, Purpose, Role, RouteError};
use serde_json::json;
use tokio::time::sleep;

use super::Skip;
use crate::proxy::incoming::ClientRequest;
use crate::proxy::sending;
use crate::proxy::{Proxy, WarmBy};

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_PATIENCE: Duration = Duration::from_secs(10);
const EVENT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Job {
    pub(super) proxy: Arc<Proxy>,
    pub(super) incoming: Arc<ClientRequest>,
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
        if self.incoming.parsed.scope.is_uncached {
            return Err(Skip::Unsupported);
        }
        let (request, next) = self.next_prompt().await?;
        let ids = match self.way {
            WarmBy::Request => &next.ids,
            WarmBy::Transfer => self.held_by_source(&next).await?,
        };
        let mut leg = self.book_when_idle(ids, next.unscored_tokens).await?;
        let outgoing = match self.way {
            WarmBy::Request if leg.identity().prefill_waits_for_decode => {
                return Err(Skip::Unsupported);
            }
            WarmBy::Request => Outgoing::new(self.incoming.operation, request),
            WarmBy::Transfer => self.transfer_request(&leg, ids)?,
        };
        let answered = async {
            let (head, reply) = sending::send(&leg, outgoing, &self.incoming.headers).await.ok()?;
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
        let (Self { incoming, turn, .. }, text) = (self, &self.proxy.text);
        let tokenize = |form, body| text.tokenize(self.source.model(), form, body, text.settings.timeout);
        let members = incoming.members().map_err(|_| Skip::NoReply)?;
        if incoming.parsed.has_ids {
            let reply = tokenize(
                Form::Text,
                json!({"prompt": turn.text(), "add_special_tokens": false}).to_string().into(),
            )
            .await;
            let ids = reply.shortfall.is_none().then_some(reply.ids).ok_or(Skip::NotTokenized)?;
            let request =
                turn.one_token_request(incoming.operation, &members, Some(&ids)).ok_or(Skip::NoReply)?;
            return Ok((
                request.into(),
                Tokenized { ids: [&incoming.parsed.prompt.ids[..], &ids].concat(), ..Tokenized::default() },
            ));
        }
        let request =
            Bytes::from(turn.one_token_request(incoming.operation, &members, None).ok_or(Skip::NoReply)?);
        Ok((
            request.clone(),
            tokenize(if incoming.operation == Operation::Chat { Form::Chat } else { Form::Text }, request)
                .await,
        ))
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
            let held = self
                .proxy
                .registry
                .fleet
                .score(&self.incoming.parsed.model, self.incoming.parsed.with_tokens(&next.ids), of_source)
                .map_err(|_| Skip::NoWorker)?;
            if held > self.incoming.parsed.prompt.ids.len() && held == std::mem::replace(&mut before, held) {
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
        let demand =
            || Demand { purpose: Purpose::Warm, admits: Some(&admits), unscored_tokens, explain: false };
        loop {
            let booked = self.incoming.parsed.dispatch(registry, Some(ids), demand());
            match booked {
                Ok(Ticket { answers: leg, .. }) => {
                    let missing = ids.len() + unscored_tokens - leg.decision.cached_tokens;
                    let block = leg.decision.stream.report().block_size.unwrap_or(1) as usize;
                    return if missing < block { Err(Skip::AlreadyCached) } else { Ok(leg) };
                }
                Err(DispatchError::Route(RouteError::Busy)) => {}
                Err(_) => return Err(Skip::NoWorker),
            }
            if began.elapsed() > IDLE_PATIENCE {
                return Err(Skip::Busy);
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    fn transfer_request(&self, target: &Leg, ids: &[u32]) -> Result<Outgoing, Skip> {
        let source =
            self.proxy.registry.get(self.source.worker()).ok_or(Skip::NoWorker)?.identity_and_ranks().0;
        let mut body = json!({"model": self.incoming.parsed.model, "prompt": ids});
        if let Some(salt) = &self.incoming.parsed.scope.salt {
            body["cache_salt"] = salt.as_str().into();
        }
        trtllm::fetch_request(&source, target.identity(), &self.proxy.settings.transfer, body)
            .ok_or(Skip::Unsupported)
    }
}
