//! Having one worker prefill for another.

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use kvatlas_dispatcher::Leg;
use kvatlas_engines::transfer::{self, HandOver, Opening, Outgoing, Pair};
use kvatlas_wire::{Failure, Relay, Watcher};

use super::client::{ClientRequest, Piece};
use super::upstream::{self, Failed, within};
use super::{Proxy, headers};

pub(super) enum Prefilled {
    /// The decode leg's request. With it goes the prefill, if that waits for the decode leg.
    Decode(Outgoing, Option<BoxFuture<'static, Result<(), Failed>>>),
    /// The prefill worker gave the whole answer.
    Complete(Box<Piece>),
    /// It could not fetch the turn before, which may be no fault of its own.
    FetchFailed,
}

pub(super) async fn prefill(
    proxy: &Proxy,
    request: &ClientRequest,
    mut leg: Leg,
    outgoing: Outgoing,
) -> Result<Prefilled, Failed> {
    let identity = leg.identity().clone();
    let profile = leg.decision.profile.clone();
    let pair = Pair {
        route: outgoing.route,
        request: &outgoing.body,
        settings: proxy.settings.transfer(),
        prefill: &identity,
        prefill_url: profile.url.as_deref().unwrap_or_default(),
        prefill_rank: leg.rank(),
        earlier_turn: proxy.warming.earlier_turn(proxy, request, &mut leg),
    };
    let patience = proxy.settings.answer_timeout;
    let flow = transfer::transfer_of(identity.engine).map_err(Failed::at(&leg))?;
    let Opening { prefill, decode } = flow.open(&pair).map_err(Failed::at(&leg))?;
    if let Some(decode) = decode {
        let headers = request.headers.clone();
        let prefilling = async move { run(&mut leg, prefill, &headers, patience).await.map(drop) };
        return Ok(Prefilled::Decode(decode, Some(Box::pin(prefilling))));
    }
    let answer = run(&mut leg, prefill, &request.headers, patience).await;
    if pair.earlier_turn.is_some() {
        proxy.warming.count_fetch(answer.is_ok());
        if answer.is_err() {
            return Ok(Prefilled::FetchFailed);
        }
    }
    let answer = serde_json::from_slice(&answer?).unwrap_or_default();
    Ok(match flow.hand_over(&pair, answer).map_err(Failed::at(&leg))? {
        HandOver::Decode(decode) => Prefilled::Decode(decode, None),
        HandOver::Complete { body, is_stream } => {
            let (mut head, ()) = Response::new(()).into_parts();
            let kind = if is_stream { "text/event-stream" } else { "application/json" };
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            Prefilled::Complete(Piece::whole(head, body).into())
        }
    })
}

async fn run(
    leg: &mut Leg,
    outgoing: Outgoing,
    headers: &hyper::HeaderMap,
    patience: std::time::Duration,
) -> Result<Bytes, Failed> {
    let (head, reply) = upstream::send(leg, outgoing, headers, patience).await?;
    let body = within(patience, reply.whole()).await.map_err(Failed::at(leg))?;
    let read_usage = || -> Result<_, Failure> {
        if headers::is_stream(&head.headers) {
            let mut relay = Relay::default();
            return relay.push(&body).map(|_| relay.usage());
        }
        Watcher::usage_of(&body)
    };
    leg.compare(read_usage().map_err(Failed::at(leg))?);
    leg.note_first_token();
    Ok(body)
}
