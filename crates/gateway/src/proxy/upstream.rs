//! Sending one leg of a request to its worker.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::header::{self, HeaderMap};
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};
use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::outage::{Outage, OutageKind};
use kvatlas_dispatcher::trace::TRACEPARENT;
use kvatlas_dispatcher::waiting::{Awaited, LookTimer};
use kvatlas_engines::steering::RANK_HEADER;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_route::{Contact, Decision};
use kvatlas_wire::{Failure, Fault, Step, Watcher};
use tokio::time::timeout;

use super::Proxy;
use super::client::{ClientRequest, Piece};
use super::http1::Call;
use super::pool::Reply;
use crate::error::ApiError;

pub(super) const MODELS_PATH: &str = "/v1/models";
/// Of an answer that has to be read whole.
pub(super) const MAX_WHOLE_BYTES: usize = 256 << 20;
const LIST_TIMEOUT: Duration = Duration::from_secs(5);

/// An attempt that has failed.
pub(super) struct Failed {
    pub(super) worker: String,
    pub(super) failure: Failure,
    /// The worker's own answer, if it gave a whole one.
    pub(super) answer: Option<Box<Piece>>,
    /// Unless the worker has been blamed already.
    pub(super) decision: Option<Box<Decision>>,
}

impl Failed {
    pub(super) fn at(leg: &Leg) -> impl FnOnce(Failure) -> Self {
        |failure| {
            leg.span.fail(failure.fault.name());
            Self { worker: leg.worker().into(), failure, answer: None, decision: leg.defer_outcome() }
        }
    }

    pub(super) fn with_answer(leg: &Leg, failure: Failure, answer: Piece) -> Self {
        Self { answer: Some(answer.into()), ..Self::at(leg)(failure) }
    }
}

pub(super) fn overloaded(error: ApiError) -> Failure {
    Fault::Overloaded.with(error.message)
}

/// Waits for something from a leg's worker, from which nothing has come `since` then.
pub(super) async fn within<T>(
    leg: &Leg,
    awaited: Awaited,
    since: Instant,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let mut timer = LookTimer::default();
    tokio::select! {
        biased;
        outcome = work => outcome,
        failure = leg.given_up(awaited, since, &mut timer) => Err(failure),
    }
}

impl Proxy {
    /// Gives the start of an answer whose status is a success.
    pub(super) async fn send(
        &self,
        leg: &Leg,
        request: &ClientRequest,
        Outgoing { route, mut body, signature }: Outgoing,
    ) -> Result<(Parts, Reply), Failed> {
        let began = Instant::now();
        let rank = leg.rank();
        let mut headers = Cow::Borrowed(&request.headers);
        let traceparent = leg.span.traceparent().and_then(|it| Some((TRACEPARENT, it.try_into().ok()?)));
        for (name, value) in
            rank.map(|rank| (RANK_HEADER, rank.into())).into_iter().chain(signature).chain(traceparent)
        {
            headers.to_mut().insert(name, value);
        }
        if let Some((field, rank)) = route.rank_field().zip(rank) {
            body = body.rewrite(|_| false, &[(field, rank.into())]);
        }
        let patience = self.settings.answer_timeout;
        let is_stream = body.get("stream") == Some(true);
        let awaited = if is_stream { Awaited::Output(patience) } else { Awaited::Whole(patience) };
        let mut bytes = body.to_bytes();
        if body.is_changed() {
            let share =
                self.intake.memory.take(bytes.len()).await.map_err(overloaded).map_err(Failed::at(leg))?;
            bytes = share.attach(bytes);
        }
        let path = if route == request.parsed.route { request.target.as_str() } else { route.path() };
        let url = leg.url().unwrap_or_default();
        let call = Call { method: &request.method, url, path, headers: &headers, body: &bytes };
        let sent = within(leg, awaited, began, self.pool.send(call)).await;
        drop(bytes);
        let (head, reply) = sent.map_err(|failure| note_unreachable(leg, failure))?;
        if head.status.is_success() {
            return Ok((head, reply));
        }
        let body =
            within(leg, awaited, began, Box::pin(self.read_whole(reply))).await.map_err(Failed::at(leg))?;
        let words = match Watcher::default().read(&body) {
            Step::Error(failure) => format!(": {}", failure.detail),
            _ => String::new(),
        };
        let fault = match head.status {
            StatusCode::NOT_FOUND if may_be_loaded_elsewhere(leg, request) => Fault::UnknownModel,
            status => Fault::of_status(status.as_u16()),
        };
        let failure = fault.with(format!("it answers {}{words}", head.status));
        Err(Failed::with_answer(leg, failure, Piece::whole(head, body)))
    }

    /// vLLM's API key guards only the routes below `/v1`. An operator who relies on it must not have the others opened.
    pub(super) async fn check_engine_key(&self, leg: &Leg, request: &ClientRequest) -> Result<(), Failed> {
        if leg.identity().quirks().guards_every_route {
            return Ok(());
        }
        let listed = self.list_models(leg.url().unwrap_or_default(), &request.headers).await;
        let (head, body) = listed.map_err(|failure| note_unreachable(leg, failure))?;
        if head.status.is_success() || head.status == StatusCode::NOT_FOUND {
            return Ok(());
        }
        let failure = Fault::of_status(head.status.as_u16()).with(format!("it answers {}", head.status));
        Err(Failed::with_answer(leg, failure, Piece::whole(head, body)))
    }

    pub(super) async fn list_models(
        &self,
        url: &str,
        headers: &HeaderMap,
    ) -> Result<(Parts, Bytes), Failure> {
        let mut headers = headers.clone();
        headers.remove(header::CONTENT_TYPE);
        let ask = async {
            let call = Call { method: &Method::GET, url, path: MODELS_PATH, headers: &headers, body: &[] };
            let (head, reply) = self.pool.send(call).await?;
            Ok((head, self.read_whole(reply).await?))
        };
        timeout(LIST_TIMEOUT, ask)
            .await
            .unwrap_or_else(|_| Err(Fault::Unavailable.with("it does not list its models")))
    }

    pub(super) async fn read_whole(&self, mut reply: Reply) -> Result<Bytes, Failure> {
        let mut share = self.intake.memory.empty_share();
        let mut whole = Vec::new();
        while let Some(piece) = reply.next().await? {
            if whole.len() + piece.len() > MAX_WHOLE_BYTES {
                return Err(too_long());
            }
            share.resize(whole.len() + piece.len()).await.map_err(overloaded)?;
            whole.extend_from_slice(&piece);
        }
        Ok(share.attach(whole.into()))
    }
}

pub(super) fn too_long() -> Failure {
    Fault::Malformed.with(format!("its answer is longer than {MAX_WHOLE_BYTES} bytes"))
}

fn note_unreachable(leg: &Leg, failure: Failure) -> Failed {
    if let Some(worker) = leg.registration().filter(|_| failure.fault == Fault::Unreachable) {
        let cause = format!("the proxy cannot connect: {}", failure.detail);
        worker.note_contact(Contact::Failing, Some(Outage::new(OutageKind::NoAnswer, cause)));
    }
    Failed::at(leg)(failure)
}

/// A worker was sent a name that its list lacks only because nobody's has it.
fn may_be_loaded_elsewhere(leg: &Leg, ClientRequest { parsed, .. }: &ClientRequest) -> bool {
    let Decision { stream, profile, .. } = &leg.decision;
    let is_other_name = !parsed.name.is_empty() && parsed.name != stream.model();
    is_other_name && parsed.holder.is_none() && profile.lists(&parsed.name) != Some(false)
}
