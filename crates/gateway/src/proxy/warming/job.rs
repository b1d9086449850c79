//! Warming one turn, in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::Ticket;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_engines::trtllm;
use kvatlas_fleet::{Scores, Stream};
use kvatlas_route::{Demand, Profile, Purpose, Role, RouteError};
use kvatlas_wire::{Members, Turn};
use serde_json::json;
use tokio::time::sleep;

use super::Skip;
use crate::proxy::Proxy;
use crate::proxy::client::ClientRequest;
use crate::proxy::settings::WarmBy;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_PATIENCE: Duration = Duration::from_secs(10);
const EVENT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Job {
    pub(super) proxy: Arc<Proxy>,
    pub(super) request: Arc<ClientRequest>,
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
        if self.request.parsed.scope.is_uncached {
            return Err(Skip::Unsupported);
        }
        let (members, next) = self.next_prompt().await?;
        let ids = match self.way {
            WarmBy::Request => &next.ids,
            WarmBy::Transfer => self.held_by_source(&next).await?,
        };
        let mut leg = self.book_when_idle(ids, next.unscored_tokens).await?;
        let outgoing = match self.way {
            WarmBy::Request if leg.identity().prefill_waits_for_decode => return Err(Skip::Unsupported),
            WarmBy::Request => Outgoing::new(self.request.route, members),
            WarmBy::Transfer => self.transfer_request(&leg, ids)?,
        };
        let sent = self.proxy.send(&leg, &self.request, outgoing).await;
        if let Ok((_, reply)) = sent
            && reply.discard().await.is_ok()
        {
            leg.note_first_token();
            return Ok(());
        }
        if self.way == WarmBy::Transfer {
            self.proxy.registry.get(self.source.worker()).inspect(|source| source.doubt_identity());
        }
        Err(Skip::Failed)
    }

    /// A one-token request for it, and its ids as far as they are known.
    async fn next_prompt(&self) -> Result<(Members, Tokenized), Skip> {
        let ClientRequest { route, parsed, .. } = &*self.request;
        let tokenize = |members| self.proxy.registry.tokenize(self.source.model(), *route, members, None);
        let extend = |ids| self.turn.one_token_request(*route, &parsed.members, ids).ok_or(Skip::NoReply);
        if !parsed.has_ids {
            let members = extend(None)?;
            return Ok((members.clone(), tokenize(members).await));
        }
        let prompt = &parsed.prompt.ids[..];
        let ids = match self.turn.ids.strip_prefix(prompt) {
            Some([_, ..]) => self.turn.ids.clone(),
            _ => self.ids_by_events().await?,
        };
        Ok((extend(Some(&ids[prompt.len()..]))?, Tokenized { ids, ..Tokenized::default() }))
    }

    /// For an engine that tells no ids. A text has many spellings in ids, so only what the source has stored counts.
    async fn ids_by_events(&self) -> Result<Vec<u32>, Skip> {
        let ClientRequest { route, parsed, .. } = &*self.request;
        let text = [("prompt", self.turn.text.as_str().into()), ("add_special_tokens", false.into())];
        let text = Members::default().rewrite(|_| false, &text);
        let mut guess = self.proxy.registry.tokenize(self.source.model(), *route, text, None).await;
        guess.ids.splice(..0, parsed.prompt.ids.iter().copied());
        // The last token is never a hit, so one more goes after those that are.
        let held = self.held_by_source(&guess).await?.len();
        guess.ids.truncate(held + 1);
        Ok(guess.ids)
    }

    /// A transfer fails if one block is missing, so it asks only for what the source's events show.
    async fn held_by_source<'a>(&self, next: &'a Tokenized) -> Result<&'a [u32], Skip> {
        if next.shortfall.is_some() {
            return Err(Skip::NotTokenized);
        }
        let parsed = &self.request.parsed;
        let began = Instant::now();
        let mut before = 0;
        loop {
            let of_source = |scores: Scores| {
                scores.rows.iter().find(|it| it.stream.id() == self.source.id()).map_or(0, |it| it.hit.gpu)
            };
            let held =
                self.proxy.registry.fleet.score(&parsed.model, parsed.with_tokens(&next.ids), of_source);
            let held = held.map_err(|_| Skip::NoWorker)?;
            if held > parsed.prompt.ids.len() && held == std::mem::replace(&mut before, held) {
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
        let registry = &self.proxy.registry;
        let began = Instant::now();
        let admits = |stream: &Stream, profile: &Profile| {
            let is_partner = self.prefill.as_ref().map_or_else(
                || registry.router.may_pair(profile, &self.source_profile),
                |it| it == stream.worker(),
            );
            profile.role == Role::Prefill && profile.url.is_some() && profile.is_ready() && is_partner
        };
        let demand =
            || Demand { purpose: Purpose::Warm, admits: Some(&admits), unscored_tokens, ..Demand::default() };
        loop {
            let booked = self.request.parsed.dispatch(registry, Some(ids), demand());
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
        let parsed = &self.request.parsed;
        let prompt = [("model", json!(parsed.model)), ("prompt", json!(ids))];
        let body = parsed.members.rewrite(|name| name != "cache_salt", &prompt);
        trtllm::fetch_request(&source, target.identity(), self.proxy.settings.transfer(), &body)
            .ok_or(Skip::Unsupported)
    }
}
