//! One request, from its first attempt to the end of its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::response::Response;
use hyper::header::HeaderValue;
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};
use kvatlas_dispatcher::incidents::Incident;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_dispatcher::{Leg, Ticket};
use kvatlas_engines::transfer::{Outgoing, transfer_of};
use kvatlas_fleet::Stream;
use kvatlas_route::{Demand, Outcome, Profile, Role, RouteError};
use kvatlas_wire::{Continuation, Decode, Failure, Fault, Flow, Relay, Route, Turn};
use tokio::time::timeout;
use tower::retry::budget::Budget;
use tracing::debug;

use super::access_log::Entry;
use super::blame::Blame;
use super::client::{self, ClientRequest, Piece};
use super::delivery::Delivery;
use super::hand_off::{self, Prefilled};
use super::settings::{Resume, WarmBy};
use super::upstream::Failed;
use super::{Proxy, headers};
use crate::error::{ApiError, Code};
use crate::intake::credentials;
use crate::memory::Share;

/// A short answer can end before its prefill leg has, which should still keep its blocks.
const LAST_PREFILL_TIMEOUT: Duration = Duration::from_secs(2);
/// A request that came as ids has not needed its tokenizer before.
const TOKENIZER_PATIENCE: Duration = Duration::from_secs(5);
/// A worker that does not know the model computes nothing, so that many are asked besides `--max-attempts`.
const MAX_UNKNOWING_WORKERS: usize = 16;

pub(super) async fn answer(
    proxy: Arc<Proxy>,
    request: Arc<ClientRequest>,
    share: Share,
    entry: Entry,
) -> Result<Response, ApiError> {
    client::respond(|client| async {
        let relay = Relay::new(request.route, proxy.settings.resume != Resume::Off);
        let mut exchange = Exchange {
            blame: Blame::new(proxy.registry.clone()),
            proxy,
            request,
            delivery: Delivery::new(client, relay, share),
            refusal: None,
            obstacle: String::new(),
            entry,
        };
        let last = exchange.run().await.inspect_err(|error| exchange.entry.note_error(error))?;
        last.head.iter().for_each(|head| exchange.entry.note_head(head.status.as_u16()));
        exchange.delivery.emit(last).await;
        Ok(())
    })
    .await
}

struct Exchange {
    proxy: Arc<Proxy>,
    request: Arc<ClientRequest>,
    delivery: Delivery,
    /// A worker's error stays here until another attempt does better.
    refusal: Option<Box<Piece>>,
    /// Why the stream cannot be continued.
    obstacle: String,
    blame: Blame,
    entry: Entry,
}

impl Exchange {
    /// Returns the last piece of the answer.
    async fn run(&mut self) -> Result<Piece, ApiError> {
        let mut ticket = self.book_in_turn().await?;
        let mut last_failure = Fault::Failed.with("");
        let mut attempts = 0;
        let mut unknowing = 0;
        let why = loop {
            let partner = ticket.prefill.as_ref().map(|leg| leg.worker().to_owned());
            let outgoing = match self.prepare(&ticket.answers) {
                Ok(outgoing) => outgoing,
                Err(why) => break why.into(),
            };
            let failed = match self.attempt(ticket, outgoing).await {
                Ok(Some(last)) => return Ok(last),
                Ok(None) => {
                    ticket = self.book()?;
                    continue;
                }
                Err(failed) => failed,
            };
            let fault = failed.failure.fault;
            // A worker that may have had the model has failed, so the client is not told that there is none.
            let is_told = fault != Fault::UnknownModel || attempts == 0;
            let failure = Box::pin(self.note_failure(failed, partner, is_told)).await;
            if is_told {
                last_failure = failure;
            }
            match fault {
                Fault::Refused => break "another would refuse it too".into(),
                Fault::TimedOut => break "it may still be computing the answer, so no other is asked".into(),
                Fault::Overloaded => break "the proxy itself is at a limit".into(),
                Fault::UnknownModel if unknowing == MAX_UNKNOWING_WORKERS => {
                    break "so did too many others".into();
                }
                Fault::UnknownModel => unknowing += 1,
                _ => {
                    attempts += 1;
                    match Box::pin(self.mend()).await.and_then(|flow| self.pay_for(flow, fault, attempts)) {
                        Ok(Flow::Done) => return Ok(self.succeed(None, None)),
                        Ok(Flow::More) => {}
                        Err(why) => break why,
                    }
                }
            }
            match self.book() {
                Ok(next) => ticket = next,
                Err(_) => break "no other worker is healthy".into(),
            }
        };
        self.give_up(last_failure, &why)
    }

    async fn book_in_turn(&mut self) -> Result<Ticket, ApiError> {
        let Self { proxy, request, entry, .. } = self;
        let (registry, parsed) = (&proxy.registry, &request.parsed);
        let admits = |_: &Stream, it: &Profile| it.url.is_some();
        let dispatch = |wait| {
            let booked =
                parsed.dispatch(registry, None, Demand { admits: Some(&admits), wait, ..Demand::default() });
            entry.note_waiting(matches!(booked, Err(DispatchError::Queued(..))));
            booked
        };
        let booked =
            registry.in_turn(registry.queueing.timeout, parsed.waiting_bytes(), &parsed.span, dispatch).await;
        booked.map_err(|error| self.unbooked(error))
    }

    /// For a further attempt, which has had its turn.
    fn book(&self) -> Result<Ticket, ApiError> {
        let longer = self.delivery.relay.continuation.as_ref().and_then(|it| it.longer_prompt());
        let book = |spared: usize| {
            let admits = |stream: &Stream, it: &Profile| {
                it.url.is_some() && self.blame.admits(stream.worker(), spared)
            };
            self.request.parsed.dispatch(
                &self.proxy.registry,
                longer,
                Demand { admits: Some(&admits), ..Demand::default() },
            )
        };
        let booked =
            (1..=self.blame.suspects()).fold(book(0), |booked, spared| booked.or_else(|_| book(spared)));
        booked.map_err(|error| self.unbooked(error))
    }

    fn unbooked(&self, error: DispatchError) -> ApiError {
        let model = &self.request.parsed.model;
        match error {
            DispatchError::Route(RouteError::NoCandidate) => {
                Code::NoHealthyWorker.with(format!("no worker of the model {model:?} has a `url`"))
            }
            _ => ApiError::of_dispatch(error, model, &self.proxy.registry),
        }
    }

    /// Until the client has something, each attempt decides anew whether its stream can be continued.
    fn prepare(&mut self, leg: &Leg) -> Result<Outgoing, &'static str> {
        let parsed = &self.request.parsed;
        let (route, members) = (parsed.route, &parsed.members);
        let quirks = leg.identity().quirks();
        let settings = &self.proxy.settings;
        let relay = &mut self.delivery.relay;
        self.entry.note_attempt(leg, parsed.prompt.ids.len() + parsed.prompt.unscored_tokens);
        if !relay.has_begun {
            let may_tell_handle = leg.decision.role == Role::Decode && self.request.route.has_prompt();
            relay.turn = may_tell_handle.then(Turn::default);
            let continuation = match settings.resume {
                Resume::Tokens if quirks.streams_ids.contains(&route) => {
                    Continuation::new(route, members, quirks.single_ids_end_characters)
                        .map_err(|field| format!("a request with this `{field}` cannot be continued"))
                }
                Resume::Tokens => Err("its engine is not known to stream token ids on this route".into()),
                _ => Err(String::new()),
            };
            relay.continuation = continuation.map(Box::new).map_err(|why| self.obstacle = why).ok();
        }
        if let Some(continuation) = &mut relay.continuation {
            let (route, body) =
                continuation.begin(members, leg.identity().context_tokens, quirks.keep_stop_field)?;
            return Ok(Outgoing::new(route, body));
        }
        // Only the reply's own ids can prove that the next turn extends it.
        let is_wanted = |way| parsed.has_ids || (way == WarmBy::Transfer && quirks.keeps_turns);
        let needs_ids = settings.warming().is_some_and(is_wanted) && quirks.streams_ids.contains(&route);
        if let Some(turn) = relay.turn.as_mut().filter(|_| needs_ids) {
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
        let Ticket { answers: mut leg, mut prefill, .. } = ticket;
        if self.request.needs_key_check {
            Box::pin(self.proxy.check_engine_key(&leg, &self.request)).await?;
        }
        let is_uncarried =
            |it: &mut Leg| transfer_of(it.identity().engine).is_ok_and(|it| !it.carries(outgoing.route));
        if prefill.take_if(is_uncarried).is_some() {
            leg.prefilled_by = None;
        }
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
            Prefilled::Complete(_) if self.delivery.relay.has_begun => {
                let failure = Fault::Malformed.with("it began anew");
                Err(Failed { worker: prefiller, failure, answer: None, decision: None })
            }
            Prefilled::Complete(mut whole) => {
                whole.head.iter_mut().for_each(|head| self.describe(&leg, head));
                Ok(self.succeed(None, Some(*whole)))
            }
        };
        last.map(Some)
    }

    /// Has one worker give the answer, or the rest of it.
    async fn serve(&mut self, mut leg: Leg, outgoing: Outgoing) -> Result<Piece, Failed> {
        let sent = Instant::now();
        let (mut head, reply) = self.proxy.send(&leg, &self.request, outgoing).await?;
        let status = head.status.as_u16();
        self.refusal = None;
        self.describe(&leg, &mut head);
        let mut arrival = self.delivery.begin(head, reply, sent).map_err(Failed::at(&leg))?;
        if self.delivery.relay.has_begun {
            leg.note_incident(Incident::AnswerResumed, None);
        }
        let mut is_under_way = false;
        loop {
            let flow = self.delivery.advance(&mut leg, &mut arrival, &self.proxy.settings).await;
            let relay = &mut self.delivery.relay;
            if let Some(id) = relay.stream.watcher.stored_id.take_if(|_| !is_under_way) {
                self.proxy.intake.stored.note(id, leg.worker());
            }
            if relay.has_begun && !std::mem::replace(&mut is_under_way, true) {
                self.note_beginning(status);
            }
            if let Some(failure) = flow.as_ref().err().filter(|_| is_under_way) {
                // The engine's own words may quote the prompt.
                leg.note_incident(Incident::AnswerBroken, Some(failure.fault.name()));
            }
            if flow.map_err(Failed::at(&leg))? == Flow::Done {
                break;
            }
            self.delivery.flush(Some(&mut arrival)).await;
        }
        let relay = &mut self.delivery.relay;
        if self.delivery.is_stream && relay.continuation.as_ref().is_none_or(|it| !it.is_cut_short) {
            arrival.keep_connection();
        }
        let runs_model = self.request.route.runs_model();
        match relay.stream.error.take().filter(|_| runs_model) {
            Some(failure) if !relay.has_begun => {
                Err(Failed::with_answer(&leg, failure, self.delivery.take_piece(true)))
            }
            Some(Failure { fault, .. }) => {
                self.proxy.faults.count(fault.name());
                leg.span.fail(fault.name());
                leg.report(if fault == Fault::Refused { Outcome::Unknown } else { Outcome::Doubtful });
                self.entry.outcome =
                    Some(if fault == Fault::Refused { "refused" } else { Code::WorkerFailed.name() });
                Ok(self.delivery.take_piece(true))
            }
            None => {
                leg.has_computed = true;
                leg.compare(relay.usage(), relay.stream.outputs);
                leg.report(if runs_model { Outcome::Success } else { Outcome::Unknown });
                Ok(self.succeed(Some(&leg), None))
            }
        }
    }

    /// The client is getting this worker's answer, so no other will be asked for it from the start.
    fn note_beginning(&mut self, status: u16) {
        let relay = &self.delivery.relay;
        self.entry.note_head(status);
        if relay.stream.error.is_none() {
            self.blame.confirm();
        }
        let is_warmed = relay.turn.is_some() && self.proxy.settings.warming().is_some();
        if relay.continuation.is_none() && !is_warmed {
            self.request = self.request.without_prompt().into();
        }
    }

    /// Only for a success, since a client that the engine refuses must not learn what is cached.
    fn describe(&self, leg: &Leg, Parts { headers: to, .. }: &mut Parts) {
        // A preflight has shown no key.
        if self.request.method == Method::OPTIONS {
            return;
        }
        to.insert("x-kvatlas-worker", headers::text(leg.worker()));
        to.insert("x-kvatlas-rank", leg.decision.stream.rank().into());
        if self.proxy.settings.reveal_hits {
            to.insert("x-kvatlas-cached-tokens", leg.predicted_hit().into());
        }
        if let Some((worker, _)) = &leg.prefilled_by {
            to.insert("x-kvatlas-prefill-worker", headers::text(worker));
        }
        to.insert("x-kvatlas-knowledge", HeaderValue::from_static(leg.knowledge.into()));
        if let Some(shortfall) = &self.request.parsed.prompt.shortfall {
            to.insert("x-kvatlas-fallback", headers::text(shortfall.reason.name()));
        }
    }

    /// With the leg that ended the answer, if one did, and the answer if it did not come through the relay.
    fn succeed(&mut self, leg: Option<&Leg>, whole: Option<Piece>) -> Piece {
        self.proxy.retries.deposit();
        self.blame.confirm();
        self.entry.outcome = Some("answered");
        let relay = &mut self.delivery.relay;
        if self.proxy.settings.warming().is_some()
            && let Relay { turn: Some(turn), continuation: Some(continuation), .. } = relay
        {
            turn.ids = continuation.longer_prompt().unwrap_or_default().into();
        }
        if self.request.route.has_prompt() {
            self.proxy.warming.after_turn(&self.proxy, &self.request, relay.turn.take().zip(leg));
        }
        whole.unwrap_or_else(|| self.delivery.take_piece(true))
    }

    /// Returns the failure in words that name the worker.
    async fn note_failure(&mut self, failed: Failed, partner: Option<String>, is_told: bool) -> Failure {
        let Failed { worker, failure: Failure { fault, detail }, answer, decision } = failed;
        if is_told {
            let is_ours = matches!(fault, Fault::TimedOut | Fault::Overloaded);
            let still_holds = |it: &Piece| {
                !is_ours && it.head.as_ref().is_some_and(|head| head.status != StatusCode::NOT_FOUND)
            };
            self.refusal = answer.or(self.refusal.take().filter(|it| still_holds(it)));
        }
        self.proxy.faults.count(fault.name());
        debug!(worker, fault = fault.name(), "an attempt failed");
        let detail = format!("the worker {worker:?} failed ({}): {detail}", fault.name());
        let judged = if self.request.route.runs_model() { fault } else { Fault::Refused };
        decision.into_iter().for_each(|decision| self.blame.judge(*decision, judged));
        if fault == Fault::UnknownModel {
            self.proxy.registry.relist(credentials(&self.request.headers));
        }
        // One that ignores the ids in a chat can still continue it as a completion.
        if fault != Fault::IgnoredIds || self.request.route != Route::Chat {
            self.blame.avoid(worker, partner, fault);
        }
        self.delivery.flush(None).await;
        Failure { fault, detail }
    }

    /// Makes the stream ready for another worker, or ends it if nothing of it is missing.
    async fn mend(&mut self) -> Result<Flow, String> {
        let registry = &self.proxy.registry;
        let Relay { has_begun, continuation, out, .. } = &mut self.delivery.relay;
        match (self.proxy.settings.resume, continuation) {
            (Resume::Off, _) => Err("--resume is off".into()),
            _ if !*has_begun => Ok(Flow::More),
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
                Ok(continuation.after_break(decode.as_ref().map(|it| it as Decode), out)?)
            }
        }
    }

    /// Takes another attempt from the limits, if the answer needs one.
    fn pay_for(&self, flow: Flow, fault: Fault, attempts: usize) -> Result<Flow, String> {
        if flow == Flow::Done {
            return Ok(flow);
        }
        if attempts >= self.proxy.settings.max_attempts.get() {
            return Err("it has had its --max-attempts".into());
        }
        if fault != Fault::Unreachable && !self.proxy.retries.withdraw() {
            self.proxy.attempts.count("over_budget");
            return Err("--retry-budget is spent".into());
        }
        self.proxy.attempts.count(if self.delivery.relay.has_begun { "resumed" } else { "retried" });
        Ok(flow)
    }

    /// The client gets the worker's own last words if there are any. Otherwise a stream that has begun ends in an
    /// error event.
    fn give_up(&mut self, Failure { fault, detail }: Failure, why: &str) -> Result<Piece, ApiError> {
        let code = match fault {
            Fault::Overloaded => Code::Overloaded,
            Fault::TimedOut => Code::WorkerTimeout,
            _ => Code::WorkerFailed,
        };
        let error = code.with(format!("{detail}; {why}"));
        let is_refusal = matches!(fault, Fault::Refused | Fault::UnknownModel);
        self.entry.outcome = Some(if is_refusal { "refused" } else { code.name() });
        let Relay { has_begun, continuation, out, stream, .. } = &mut self.delivery.relay;
        if !*has_begun {
            return self.refusal.take().map(|whole| *whole).ok_or(error);
        }
        if !self.delivery.is_stream {
            return Err(error);
        }
        if !continuation.as_mut().is_some_and(|it| it.end_as_worker_did(out)) {
            self.request.route.write_error(error.as_refusal(), stream.events, out);
        }
        Ok(self.delivery.take_piece(true))
    }
}
