//! One request, from its first attempt to the end of its answer.
//!
//! The client's connection polls it, so when the client leaves it is
//! dropped, and its lease, its connection and its buffers with it.

mod recovery;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use hyper::header::CONTENT_TYPE;
use hyper::http::response::Parts;
use kvatlas_openai::{Endpoint, Events, Failure, Fault, Flow, Seam, Watcher};
use tokio::time::timeout;

use super::asked::Asked;
use super::leg::Leg;
use super::upstream::Reply;
use super::{Proxy, Resume, headers};
use crate::api::error::ApiError;
use crate::spec::Engine;

/// For the end of a stream after its `[DONE]`, so that the connection can be used again.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_millis(100);

enum Relay {
    /// With the reason why it cannot be continued.
    Plain(Watcher, String),
    Seamed(Box<Seam>),
}

#[expect(clippy::large_enum_variant, reason = "there is one for each request, and it is mostly the largest")]
enum State {
    Ready,
    Streaming {
        leg: Leg,
        reply: Reply,
        events: Events,
    },
    /// With the worker's name.
    Failed(String, Failure),
    Ended,
}

pub(super) struct Exchange {
    proxy: Arc<Proxy>,
    asked: Asked,
    state: State,
    relay: Relay,
    attempts: usize,
    shunned: Vec<String>,
    /// The last failure, for when no other worker is left.
    last_words: Option<String>,
    head: Option<Parts>,
    /// What the client is to get next.
    out: Vec<u8>,
    has_begun: bool,
    /// The answer, if it is not a stream. A worker's error stays here until another attempt does better.
    whole: Option<Result<Response, ApiError>>,
    outcome: Option<&'static str>,
}

impl Exchange {
    pub(super) fn new(proxy: Arc<Proxy>, asked: Asked) -> Box<Self> {
        Box::new(Self {
            proxy,
            asked,
            state: State::Ready,
            relay: Relay::Plain(Watcher::default(), String::new()),
            attempts: 0,
            shunned: Vec::new(),
            last_words: None,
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
        while self.out.is_empty() {
            self.state = match std::mem::replace(&mut self.state, State::Ended) {
                State::Ready => self.attempt().await,
                State::Streaming { leg, reply, events } => self.relay_more(leg, reply, events).await,
                State::Failed(worker, failure) => Box::pin(self.recover(worker, failure)).await,
                State::Ended => return,
            };
            self.has_begun |= !self.out.is_empty();
        }
    }

    async fn attempt(&mut self) -> State {
        let longer = if let Relay::Seamed(seam) = &self.relay { seam.longer_prompt() } else { None };
        let leg = match Leg::book(&self.proxy.registry, &self.asked, longer, &self.shunned) {
            Ok(leg) => leg,
            Err(_) if self.attempts > 0 => return self.give_up("no other worker is healthy"),
            Err(error) => {
                self.whole = Some(Err(error));
                return State::Ended;
            }
        };
        self.attempts += 1;
        let (endpoint, body) = match self.prepare(&leg) {
            Ok(prepared) => prepared,
            Err(why) => return self.give_up(why),
        };
        let patience = self.proxy.settings.answer_timeout;
        let sent = within(patience, leg.send(endpoint, &self.asked.headers, body)).await;
        let (mut head, reply) = match sent {
            Ok(answer) => answer,
            Err(failure) => return failed(&leg, failure),
        };
        head = {
            let (mut ours, ()) = Response::new(()).into_parts();
            (ours.status, ours.headers) = (head.status, headers::for_client(head.headers));
            ours
        };
        if head.status.is_success() {
            leg.describe(&self.asked, &mut head.headers);
            if head
                .headers
                .get(CONTENT_TYPE)
                .is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"))
            {
                self.head = Some(head);
                return State::Streaming { leg, reply, events: Events::default() };
            }
        }
        match within(patience, reply.whole()).await {
            Ok(body) => self.take_whole(leg, head, body),
            Err(failure) => failed(&leg, failure),
        }
    }

    /// Until the client has something, each attempt decides anew whether its stream can be continued.
    fn prepare(&mut self, leg: &Leg) -> Result<(Endpoint, Bytes), &'static str> {
        let (asked, engine) = (&self.asked, leg.identity.engine);
        let returns_ids = engine == Some(Engine::Vllm)
            || (engine, asked.endpoint) == (Some(Engine::Sglang), Endpoint::Completions);
        let members = (self.proxy.settings.resume == Resume::Tokens).then(|| asked.members().ok()).flatten();
        if !self.has_begun {
            let plain = |why: String| Relay::Plain(Watcher::default(), why);
            self.relay = match &members {
                None => plain(String::new()),
                Some(_) if !returns_ids => plain("its engine is not known to stream token ids".into()),
                Some(members) => match Seam::new(asked.endpoint, members, engine == Some(Engine::Vllm)) {
                    Ok(seam) => Relay::Seamed(seam.into()),
                    Err(field) => plain(format!("a request with this `{field}` cannot be continued")),
                },
            };
        }
        match (&mut self.relay, members) {
            (Relay::Seamed(seam), Some(members)) => seam
                .begin(&members, leg.identity.context_tokens)
                .map(|(endpoint, body)| (endpoint, body.into())),
            _ => Ok((asked.endpoint, asked.body.clone())),
        }
    }

    fn take_whole(&mut self, mut leg: Leg, head: Parts, body: Bytes) -> State {
        let (status, mut watcher) = (head.status, Watcher::default());
        let read = watcher.read(&body);
        let failure = match read {
            _ if !status.is_success() => {
                let words = read.err().map(|failure| format!(": {}", failure.detail)).unwrap_or_default();
                Fault::of_status(status.as_u16()).with(format!("it answers {status}{words}"))
            }
            Err(failure) => return failed(&leg, failure),
            Ok(()) if self.has_begun => {
                return failed(&leg, Fault::Malformed.with("its answer is not a stream"));
            }
            Ok(()) => {
                leg.has_computed = true;
                leg.compare(watcher.usage);
                self.whole = Some(Ok(Response::from_parts(head, body.into())));
                return self.succeed();
            }
        };
        self.whole = Some(Ok(Response::from_parts(head, body.into())));
        failed(&leg, failure)
    }

    async fn relay_more(&mut self, mut leg: Leg, mut reply: Reply, mut events: Events) -> State {
        let settings = &self.proxy.settings;
        let patience = if leg.has_computed { settings.stall_timeout } else { settings.answer_timeout };
        let flow = within(patience, reply.next()).await.and_then(|bytes| {
            events.push(&bytes.ok_or_else(|| Fault::Broken.with("the stream ended early"))?)?;
            let mut flow = Flow::More;
            while flow == Flow::More
                && let Some(event) = events.pop()
            {
                flow = match &mut self.relay {
                    Relay::Plain(watcher, _) => watcher.take(event, &mut self.out),
                    Relay::Seamed(seam) => seam.take(event, &mut self.out),
                }?;
                if !event.starts_with(b":") {
                    leg.note_first_token();
                }
            }
            Ok(flow)
        });
        match flow {
            Ok(Flow::More) => State::Streaming { leg, reply, events },
            Ok(Flow::Done) => {
                let (usage, has_ended) = match &self.relay {
                    Relay::Plain(watcher, _) => (watcher.usage, true),
                    Relay::Seamed(seam) => (seam.usage, seam.has_usage),
                };
                leg.compare(usage);
                if has_ended {
                    tokio::spawn(timeout(LAST_BYTES_TIMEOUT, reply.whole()));
                }
                self.succeed()
            }
            Err(failure) => failed(&leg, failure),
        }
    }

    fn succeed(&mut self) -> State {
        self.proxy.retries.earn();
        self.outcome = Some("answered");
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

async fn within<T>(patience: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(patience, work)
        .await
        .unwrap_or_else(|_| Err(Fault::Stalled.with(format!("nothing came for {patience:?}"))))
}
