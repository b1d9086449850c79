//! One request, from its first attempt to the end of its answer.
//!
//! The client's connection polls it, so when the client leaves it is dropped, and its leases, its
//! connections and its buffers with it.

mod paired;
mod recovery;
mod relay;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use hyper::StatusCode;
use hyper::http::response::Parts;
use kvatlas_dispatcher::dispatch::{DispatchError, Ticket};
use kvatlas_dispatcher::leg::Leg;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_fleet::Stream;
use kvatlas_openai::{Continuation, Failure, Fault, Turn, Watcher};
use kvatlas_route::{Demand, Profile, Role, RouteError};
use tokio::time::timeout;

use self::paired::Prefilling;
use self::relay::{Relay, Streaming};
use super::incoming::ClientRequest;
use super::sending;
use super::{Proxy, Resume, WarmBy, headers};
use crate::error::{ApiError, Code};

/// A short answer can end before its prefill leg has, which should still keep its blocks.
const LAST_PREFILL_TIMEOUT: Duration = Duration::from_secs(2);

enum State {
    Ready,
    Booked(Box<Leg>, Outgoing),
    Streaming(Box<Streaming>),
    /// With the worker's name.
    Failed(String, Failure),
    Ended,
}

pub(super) struct Exchange {
    proxy: Arc<Proxy>,
    incoming: Arc<ClientRequest>,
    state: State,
    prefilling: Option<Prefilling>,
    relay: Relay,
    /// While a decode worker answers.
    turn: Option<Turn>,
    attempts: usize,
    /// Whether a prefill may fetch the turn before from its decode worker.
    may_fetch: bool,
    /// This attempt's prefill worker.
    partner: Option<String>,
    shunned: Vec<String>,
    /// Either of a pair may be why its transfer failed. They are taken again, in this order, if there are no others.
    suspects: Vec<String>,
    /// The last failure, for when no other worker is left.
    last_failure: Option<String>,
    head: Option<Parts>,
    /// What the client is to get next.
    out: Vec<u8>,
    has_begun: bool,
    /// The answer, if it is not a stream. A worker's error stays here until another attempt does better.
    whole: Option<Result<Response, ApiError>>,
    outcome: Option<&'static str>,
}

impl Exchange {
    pub(super) fn new(proxy: Arc<Proxy>, incoming: ClientRequest) -> Box<Self> {
        Box::new(Self {
            proxy,
            incoming: incoming.into(),
            state: State::Ready,
            prefilling: None,
            relay: Relay::Plain(Watcher::default(), String::new()),
            turn: None,
            attempts: 0,
            may_fetch: true,
            partner: None,
            shunned: Vec::new(),
            suspects: Vec::new(),
            last_failure: None,
            head: None,
            out: Vec::new(),
            has_begun: false,
            whole: None,
            outcome: Some("cancelled"),
        })
    }

    /// The head waits for the first event, so that until then another worker can be tried.
    pub(super) async fn answer(mut self: Box<Self>) -> Result<Response, ApiError> {
        self.advance().await;
        let Some(head) = self.head.take().filter(|_| self.has_begun) else {
            return self
                .whole
                .take()
                .unwrap_or_else(|| Ok(Response::default()))
                .inspect_err(|_| self.outcome = None);
        };
        let pieces = futures_util::stream::unfold(self, |mut this| async {
            this.advance().await;
            let piece = Bytes::from(std::mem::take(&mut this.out));
            (!piece.is_empty()).then_some((Ok::<_, Infallible>(piece), this))
        });
        Ok(Response::from_parts(head, Body::from_stream(pieces)))
    }

    /// Goes on until there is something for the client, or nothing more will come.
    async fn advance(&mut self) {
        while self.out.is_empty() && !matches!(self.state, State::Ended) {
            let Some(mut prefilling) = self.prefilling.take() else {
                self.step().await;
                continue;
            };
            // Whichever leg fails, the other is dropped, and so cancelled.
            let mut has_prefilled = false;
            let prefill_fails = async {
                let failure = prefilling.as_mut().await.err();
                has_prefilled = true;
                failure
            };
            tokio::select! {
                biased;
                Some(failure) = prefill_fails => self.state = self.prefill_failed(failure),
                () = self.step() => {}
            }
            match self.state {
                _ if has_prefilled => {}
                State::Streaming(_) => self.prefilling = Some(prefilling),
                State::Ended => drop(tokio::spawn(timeout(LAST_PREFILL_TIMEOUT, prefilling))),
                _ => {}
            }
        }
    }

    async fn step(&mut self) {
        self.state = match std::mem::replace(&mut self.state, State::Ended) {
            State::Ready => self.attempt().await,
            State::Booked(leg, outgoing) => self.send(*leg, outgoing).await,
            State::Streaming(stream) => self.relay_more(stream).await,
            State::Failed(worker, failure) => Box::pin(self.recover(worker, failure)).await,
            State::Ended => State::Ended,
        };
        self.has_begun |= !self.out.is_empty();
    }

    async fn attempt(&mut self) -> State {
        let longer = if let Relay::Resumable(continuation) = &self.relay {
            continuation.longer_prompt()
        } else {
            None
        };
        let book = |spared: usize| {
            let admits = |stream: &Stream, profile: &Profile| {
                profile.url.is_some()
                    && self.shunned.iter().chain(&self.suspects[spared..]).all(|it| it != stream.worker())
            };
            let demand = Demand { admits: Some(&admits), ..Demand::default() };
            let (parsed, registry) = (&self.incoming.parsed, &self.proxy.registry);
            parsed.dispatch(registry, longer, demand).map_err(|error| match error {
                DispatchError::Route(RouteError::NoCandidate) => Code::NoHealthyWorker
                    .with(format!("no worker of the model {:?} has a `url`", parsed.model)),
                _ => ApiError::of_dispatch(error, &parsed.model, registry),
            })
        };
        let Ticket { answers: leg, prefill } = match (1..=self.suspects.len())
            .fold(book(0), |booked, spared| booked.or_else(|_| book(spared)))
        {
            Ok(ticket) => ticket,
            Err(_) if self.attempts > 0 => return self.give_up("no other worker is healthy"),
            Err(error) => {
                self.whole = Some(Err(error));
                return State::Ended;
            }
        };
        self.attempts += 1;
        self.partner = prefill.as_ref().map(|leg| leg.worker().to_owned());
        match (self.prepare(&leg), prefill) {
            (Err(why), _) => self.give_up(why),
            (Ok(outgoing), None) => State::Booked(leg.into(), outgoing),
            (Ok(outgoing), Some(prefill)) => Box::pin(self.prefill(prefill, leg, outgoing)).await,
        }
    }

    /// Until the client has something, each attempt decides anew whether its stream can be continued.
    fn prepare(&mut self, leg: &Leg) -> Result<Outgoing, &'static str> {
        let (incoming, quirks, settings) = (&self.incoming, leg.identity().quirks(), &self.proxy.settings);
        let returns_ids = quirks.streams_ids.contains(&incoming.operation);
        let members = (settings.resume == Resume::Tokens).then(|| incoming.members().ok()).flatten();
        if !self.has_begun {
            self.turn = (leg.role() == Role::Decode).then(Turn::default);
            let plain = |why: String| Relay::Plain(Watcher::default(), why);
            self.relay = match &members {
                None => plain(String::new()),
                Some(_) if !returns_ids => plain("its engine is not known to stream token ids".into()),
                Some(members) => {
                    match Continuation::new(incoming.operation, members, quirks.single_ids_end_characters) {
                        Ok(continuation) => Relay::Resumable(continuation.into()),
                        Err(field) => plain(format!("a request with this `{field}` cannot be continued")),
                    }
                }
            };
        }
        if let (Relay::Resumable(continuation), Some(members)) = (&mut self.relay, members) {
            return continuation
                .begin(&members, leg.identity().context_tokens)
                .map(|(operation, body)| Outgoing::new(operation, body));
        }
        // Only the reply's own ids can prove that the next turn extends it.
        if let Some(turn) =
            self.turn.as_mut().filter(|_| quirks.keeps_turns && settings.warm_by == Some(WarmBy::Transfer))
            && let Ok(members) = incoming.members()
        {
            turn.hides_ids = members.small("return_token_ids") != true;
            return Ok(Outgoing::new(
                incoming.operation,
                members.rewrite(|_| false, &[("return_token_ids", true.into())]),
            ));
        }
        Ok(Outgoing::new(incoming.operation, incoming.body.clone()))
    }

    async fn send(&mut self, leg: Leg, outgoing: Outgoing) -> State {
        let patience = self.proxy.settings.answer_timeout;
        let (theirs, reply) =
            match within(patience, sending::send(&leg, outgoing, &self.incoming.headers)).await {
                Ok(answer) => answer,
                Err(failure) => return failed(&leg, failure),
            };
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.headers) = (theirs.status, headers::for_client(theirs.headers));
        if head.status.is_success() {
            // Should this stream fail too, an earlier worker's error would not be the reason.
            self.whole = None;
            sending::describe(&leg, &self.incoming, &self.proxy.settings, &mut head.headers);
            if headers::is_stream(&head.headers) {
                self.head = Some(head);
                return State::Streaming(Streaming::new(leg, reply));
            }
        }
        match within(patience, reply.whole()).await {
            Ok(body) => self.take_whole(leg, head, body),
            Err(failure) => failed(&leg, failure),
        }
    }

    fn take_whole(&mut self, mut leg: Leg, head: Parts, body: Bytes) -> State {
        if !head.status.is_success() {
            let failure = refusal(head.status, &body);
            self.whole = Some(Ok(Response::from_parts(head, body.into())));
            return failed(&leg, failure);
        }
        let mut watcher = Watcher::default();
        match watcher.read(&body) {
            Err(failure) => return failed(&leg, failure),
            Ok(()) if self.has_begun => {
                return failed(&leg, Fault::Malformed.with("its answer is not a stream"));
            }
            Ok(()) => leg.has_computed = true,
        }
        leg.compare(watcher.usage);
        let changed = self.turn.as_mut().and_then(|turn| turn.read(&body));
        self.whole =
            Some(Ok(Response::from_parts(head, changed.map_or(body.into(), |it| it.to_string().into()))));
        self.succeed(Some(&leg))
    }

    /// With the leg that ended the answer, if one did.
    fn succeed(&mut self, leg: Option<&Leg>) -> State {
        self.proxy.retries.earn();
        self.outcome = Some("answered");
        if self.proxy.settings.warm_by == Some(WarmBy::Transfer)
            && let (Some(turn), Relay::Resumable(continuation)) = (&mut self.turn, &self.relay)
        {
            turn.ids = continuation.longer_prompt().unwrap_or_default().into();
        }
        self.proxy.warming.after_turn(
            &self.proxy,
            &self.incoming,
            self.turn.take().zip(leg),
            self.partner.take(),
        );
        State::Ended
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.outcome.inspect(|outcome| self.proxy.outcomes.count(outcome));
    }
}

fn failed(leg: &Leg, failure: Failure) -> State {
    State::Failed(leg.worker().to_owned(), failure)
}

fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let words = Watcher::default().read(body).err().map(|failure| format!(": {}", failure.detail));
    Fault::of_status(status.as_u16()).with(format!("it answers {status}{}", words.unwrap_or_default()))
}

async fn within<T>(patience: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(patience, work).await.unwrap_or_else(|_| Err(Fault::Stalled.with("nothing came in time")))
}
