//! One request, from its first attempt to the end of its answer.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use hyper::http::response::Parts;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_dispatcher::{Leg, Ticket};
use kvatlas_engines::transfer::Outgoing;
use kvatlas_fleet::Stream;
use kvatlas_route::{Demand, Profile, Role, RouteError};
use kvatlas_wire::{Continuation, Decode, Failure, Fault, Flow, Relay, Route, Turn, Watcher, write_event};
use tokio::time::{Instant, timeout};
use tower::retry::budget::Budget;
use tracing::debug;

use super::client::{self, Client, ClientRequest, Piece};
use super::hand_off::{self, Prefilled};
use super::settings::{Resume, WarmBy};
use super::upstream::{self, Failed, Reply, within};
use super::{Proxy, headers};
use crate::error::{ApiError, Code};

/// A short answer can end before its prefill leg has, which should still keep its blocks.
const LAST_PREFILL_TIMEOUT: Duration = Duration::from_secs(2);
/// For the end of a stream after its `[DONE]`, so that the connection can be used again.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_millis(100);
/// A request that came as ids has not needed its tokenizer before.
const TOKENIZER_PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn answer(proxy: Arc<Proxy>, request: ClientRequest) -> Result<Response, ApiError> {
    client::respond(|client| async {
        let mut exchange = Exchange {
            proxy,
            request: request.into(),
            client,
            relay: Relay::default(),
            head: None,
            refusal: None,
            obstacle: String::new(),
            shunned: Vec::new(),
            suspects: Vec::new(),
            outcome: Some("cancelled"),
        };
        let last = exchange.run().await.inspect_err(|_| exchange.outcome = None)?;
        exchange.client.emit(last).await;
        Ok(())
    })
    .await
}

struct Exchange {
    proxy: Arc<Proxy>,
    request: Arc<ClientRequest>,
    client: Client,
    relay: Relay,
    /// A stream's head waits for its first event, so that until then another worker can be tried.
    head: Option<Parts>,
    /// A worker's error stays here until another attempt does better.
    refusal: Option<Box<Piece>>,
    /// Why the stream cannot be continued.
    obstacle: String,
    shunned: Vec<String>,
    /// Either of a pair may be why its transfer failed. They are taken again, in this order, if there are no others.
    suspects: Vec<String>,
    outcome: Option<&'static str>,
}

impl Exchange {
    /// Returns the last piece of the answer.
    async fn run(&mut self) -> Result<Piece, ApiError> {
        let mut ticket = self.book()?;
        let mut last_failure = String::new();
        let mut attempts = 0;
        let why = loop {
            attempts += 1;
            let partner = ticket.prefill.as_ref().map(|leg| leg.worker().to_owned());
            let outgoing = match self.prepare(&ticket.answers) {
                Ok(outgoing) => outgoing,
                Err(why) => break why.into(),
            };
            let Failed { worker, failure, answer } = match self.attempt(ticket, outgoing).await {
                Ok(Some(last)) => return Ok(last),
                Ok(None) => {
                    attempts -= 1;
                    ticket = self.book()?;
                    continue;
                }
                Err(failed) => failed,
            };
            self.refusal = answer.or(self.refusal.take());
            self.flush().await;
            self.head = None;
            let Failure { fault, detail } = failure;
            self.proxy.faults.count(fault.name());
            debug!(worker, fault = fault.name(), attempt = attempts, "an attempt failed");
            last_failure = format!("the worker {worker:?} failed ({}): {detail}", fault.name());
            if fault == Fault::Refused {
                let last = match self.refusal {
                    None if !self.relay.has_begun => Err(Code::InvalidRequest.with(detail)),
                    _ => self.give_up(format!("{last_failure}; another would refuse it too")),
                };
                self.outcome = Some("refused");
                return last;
            }
            self.blame(worker, partner, fault);
            match Box::pin(self.mend()).await {
                Ok(Flow::Done) => return Ok(self.succeed(None, None)),
                Ok(Flow::More) => {}
                Err(why) => break why,
            }
            if attempts >= self.proxy.settings.max_attempts.get() {
                break "it has had its --max-attempts".into();
            }
            if fault != Fault::Unreachable && !self.proxy.retries.withdraw() {
                self.proxy.attempts.count("over_budget");
                break "--retry-budget is spent".into();
            }
            self.proxy.attempts.count(if self.relay.has_begun { "resumed" } else { "retried" });
            match self.book() {
                Ok(next) => ticket = next,
                Err(_) => break "no other worker is healthy".into(),
            }
        };
        self.give_up(format!("{last_failure}; {why}"))
    }

    fn book(&self) -> Result<Ticket, ApiError> {
        let parsed = &self.request.parsed;
        let registry = &self.proxy.registry;
        let longer = self.relay.continuation.as_ref().and_then(|it| it.longer_prompt());
        let book = |spared: usize| {
            let admits = |stream: &Stream, profile: &Profile| {
                profile.url.is_some()
                    && self.shunned.iter().chain(&self.suspects[spared..]).all(|it| it != stream.worker())
            };
            parsed.dispatch(registry, longer, Demand { admits: Some(&admits), ..Demand::default() })
        };
        let booked =
            (1..=self.suspects.len()).fold(book(0), |booked, spared| booked.or_else(|_| book(spared)));
        booked.map_err(|error| match error {
            DispatchError::Route(RouteError::NoCandidate) => {
                Code::NoHealthyWorker.with(format!("no worker of the model {:?} has a `url`", parsed.model))
            }
            _ => ApiError::of_dispatch(error, &parsed.model, registry),
        })
    }

    /// Until the client has something, each attempt decides anew whether its stream can be continued.
    fn prepare(&mut self, leg: &Leg) -> Result<Outgoing, &'static str> {
        let route = self.request.route;
        let members = &self.request.parsed.members;
        let quirks = leg.identity().quirks();
        let settings = &self.proxy.settings;
        if !self.relay.has_begun {
            self.relay.turn = (leg.decision.role == Role::Decode).then(Turn::default);
            let continuation = match settings.resume {
                Resume::Tokens if quirks.streams_ids.contains(&route) => {
                    Continuation::new(route, members, quirks.single_ids_end_characters)
                        .map_err(|field| format!("a request with this `{field}` cannot be continued"))
                }
                Resume::Tokens => Err("its engine is not known to stream token ids".into()),
                _ => Err(String::new()),
            };
            self.relay.continuation = continuation.map(Box::new).map_err(|why| self.obstacle = why).ok();
        }
        if let Some(continuation) = &mut self.relay.continuation {
            let (route, body) = continuation.begin(members, leg.identity().context_tokens)?;
            return Ok(Outgoing::new(route, body));
        }
        // Only the reply's own ids can prove that the next turn extends it.
        let needs_ids = quirks.keeps_turns && settings.warming() == Some(WarmBy::Transfer);
        if let Some(turn) = self.relay.turn.as_mut().filter(|_| needs_ids) {
            turn.hides_ids = members.small("return_token_ids") != true;
            return Ok(Outgoing::new(
                route,
                members.rewrite(|_| false, &[("return_token_ids", true.into())]),
            ));
        }
        Ok(Outgoing::new(route, members.clone()))
    }

    /// `None` if the attempt is not to count.
    async fn attempt(&mut self, ticket: Ticket, outgoing: Outgoing) -> Result<Option<Piece>, Failed> {
        let Ticket { answers: leg, prefill } = ticket;
        let Some(prefill) = prefill else { return self.serve(leg, outgoing).await.map(Some) };
        let prefiller = prefill.worker().to_owned();
        let last = match Box::pin(hand_off::prefill(&self.proxy, &self.request, prefill, outgoing)).await? {
            Prefilled::FetchFailed => return Ok(None),
            Prefilled::Decode(outgoing, None) => Box::pin(self.serve(leg, outgoing)).await,
            Prefilled::Decode(outgoing, Some(mut prefilling)) => {
                // Whichever leg fails, the other is dropped, and so cancelled.
                let mut serving = Box::pin(self.serve(leg, outgoing));
                tokio::select! {
                    biased;
                    prefilled = &mut prefilling => prefilled?,
                    last = &mut serving => {
                        return last.inspect(|_| drop(tokio::spawn(timeout(LAST_PREFILL_TIMEOUT, prefilling)))).map(Some);
                    }
                }
                serving.await
            }
            Prefilled::Complete(_) if self.relay.has_begun => Err(Failed {
                worker: prefiller,
                failure: Fault::Malformed.with("it began anew"),
                answer: None,
            }),
            Prefilled::Complete(mut whole) => {
                whole.head.iter_mut().for_each(|head| self.describe(&leg, head));
                Ok(self.succeed(None, Some(*whole)))
            }
        };
        last.map(Some)
    }

    /// Has one worker give the answer, or the rest of it.
    async fn serve(&mut self, mut leg: Leg, outgoing: Outgoing) -> Result<Piece, Failed> {
        let patience = self.proxy.settings.answer_timeout;
        let (mut head, reply) = upstream::send(&leg, outgoing, &self.request.headers, patience).await?;
        self.refusal = None;
        self.describe(&leg, &mut head);
        if headers::is_stream(&head.headers) {
            self.head = Some(head).filter(|_| !self.relay.has_begun);
            self.relay_stream(&mut leg, reply).await.map_err(Failed::at(&leg))?;
            return Ok(self.succeed(Some(&leg), None));
        }
        let body = within(patience, reply.whole()).await.map_err(Failed::at(&leg))?;
        let usage = Watcher::usage_of(&body).map_err(Failed::at(&leg))?;
        if self.relay.has_begun {
            return Err(Failed::at(&leg)(Fault::Malformed.with("its answer is not a stream")));
        }
        leg.has_computed = true;
        leg.compare(usage);
        let changed = self.relay.turn.as_mut().and_then(|turn| turn.read(&body));
        Ok(self
            .succeed(Some(&leg), Some(Piece::whole(head, changed.map_or(body, |it| it.to_string().into())))))
    }

    async fn relay_stream(&mut self, leg: &mut Leg, mut reply: Reply) -> Result<(), Failure> {
        self.relay.begin_stream();
        let mut deadline = Instant::now() + self.proxy.settings.answer_timeout;
        loop {
            let bytes = within(deadline - Instant::now(), reply.next()).await?;
            let seen = self.relay.events_seen;
            let flow = self.relay.push(&bytes.ok_or_else(|| Fault::Broken.with("the stream ended early"))?);
            if self.relay.events_seen > seen {
                leg.note_first_token();
                deadline = Instant::now() + self.proxy.settings.stall_timeout;
            }
            if flow? == Flow::Done {
                break;
            }
            self.flush().await;
        }
        leg.compare(self.relay.usage());
        if self.relay.continuation.as_ref().is_none_or(|it| it.has_usage) {
            tokio::spawn(timeout(LAST_BYTES_TIMEOUT, reply.whole()));
        }
        Ok(())
    }

    fn take_piece(&mut self, is_last: bool) -> Piece {
        Piece { head: self.head.take(), data: std::mem::take(&mut self.relay.out).into(), is_last }
    }

    async fn flush(&mut self) {
        if !self.relay.out.is_empty() {
            let piece = self.take_piece(false);
            self.client.emit(piece).await;
        }
    }

    /// Only for a success, since a client that the engine refuses must not learn what is cached.
    fn describe(&self, leg: &Leg, Parts { headers: to, .. }: &mut Parts) {
        to.insert("x-kvatlas-worker", headers::text(leg.worker()));
        to.insert("x-kvatlas-rank", leg.decision.stream.rank().into());
        if self.proxy.settings.reveal_hits {
            let hit = leg.prefilled_by.as_ref().map_or(leg.decision.cached_tokens, |it| it.1);
            to.insert("x-kvatlas-cached-tokens", hit.into());
        }
        if let Some((worker, _)) = &leg.prefilled_by {
            to.insert("x-kvatlas-prefill-worker", headers::text(worker));
        }
        if let Some(shortfall) = &self.request.parsed.prompt.shortfall {
            to.insert("x-kvatlas-fallback", headers::text(shortfall.reason.name()));
        }
    }

    /// With the leg that ended the answer, if one did, and the answer if it is not a stream.
    fn succeed(&mut self, leg: Option<&Leg>, whole: Option<Piece>) -> Piece {
        self.proxy.retries.deposit();
        self.outcome = Some("answered");
        if self.proxy.settings.warming() == Some(WarmBy::Transfer)
            && let Relay { turn: Some(turn), continuation: Some(continuation), .. } = &mut self.relay
        {
            turn.ids = continuation.longer_prompt().unwrap_or_default().into();
        }
        self.proxy.warming.after_turn(&self.proxy, &self.request, self.relay.turn.take().zip(leg));
        whole.unwrap_or_else(|| self.take_piece(true))
    }

    fn blame(&mut self, worker: String, partner: Option<String>, fault: Fault) {
        match partner {
            Some(partner) if fault == Fault::Failed && partner != worker => {
                let pair = [worker, partner];
                pair.iter()
                    .filter_map(|name| self.proxy.registry.get(name))
                    .for_each(|it| it.doubt_identity());
                self.suspects.extend(pair);
            }
            // It can still continue the chat as a completion.
            _ if fault == Fault::IgnoredIds && self.request.route == Route::Chat => {}
            _ => self.shunned.push(worker),
        }
    }

    /// Makes the stream ready for another worker, or ends it if nothing of it is missing.
    async fn mend(&mut self) -> Result<Flow, String> {
        let registry = &self.proxy.registry;
        match (self.proxy.settings.resume, &mut self.relay.continuation) {
            (Resume::Off, _) => Err("--resume is off".into()),
            _ if !self.relay.has_begun => Ok(Flow::More),
            (Resume::Retry, _) => Err("the answer had begun, and --resume is not tokens".into()),
            (Resume::Tokens, None) => Err(self.obstacle.clone()),
            (Resume::Tokens, Some(continuation)) => {
                let model = match registry.fleet.base_model(&self.request.parsed.model) {
                    Ok(base) if continuation.needs_decoding() => {
                        registry.tokenizer(&base, TOKENIZER_PATIENCE).await
                    }
                    _ => None,
                };
                let decode =
                    model.map(|model| move |ids: &[u32], skips_special| model.decode(ids, skips_special));
                Ok(continuation.after_break(decode.as_ref().map(|it| it as Decode), &mut self.relay.out)?)
            }
        }
    }

    /// A stream that has begun ends in an error event, and without `[DONE]`.
    fn give_up(&mut self, message: String) -> Result<Piece, ApiError> {
        let error = Code::WorkerFailed.with(message);
        self.outcome = Some(error.code.name());
        if !self.relay.has_begun {
            return self.refusal.take().map(|whole| *whole).ok_or(error);
        }
        write_event(&mut self.relay.out, serde_json::json!(error.into_body()));
        Ok(self.take_piece(true))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.outcome.inspect(|outcome| self.proxy.outcomes.count(outcome));
    }
}
