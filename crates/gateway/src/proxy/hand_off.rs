//! Having one worker prefill for another.

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::waiting::Awaited;
use kvatlas_engines::transfer::{self, HandOver, Opening, Outgoing, Pair};
use kvatlas_route::Outcome;
use kvatlas_wire::{Fault, Relay, Step};

use super::client::{ClientRequest, Piece};
use super::upstream::{Failed, within};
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
    proxy: &Arc<Proxy>,
    request: &Arc<ClientRequest>,
    mut leg: Leg,
    outgoing: Outgoing,
) -> Result<Prefilled, Failed> {
    let identity = leg.identity().clone();
    let profile = leg.decision.profile.clone();
    let pair = Pair {
        id: fastrand::u128(..),
        route: outgoing.route,
        request: &outgoing.body,
        settings: proxy.settings.transfer(),
        prefill: &identity,
        prefill_url: profile.url.as_deref().unwrap_or_default(),
        prefill_rank: leg.rank(),
        earlier_turn: proxy.warming.earlier_turn(proxy, request, &mut leg),
    };
    let flow = transfer::transfer_of(identity.engine).map_err(Failed::at(&leg))?;
    let Opening { prefill, decode } = flow.open(&pair).map_err(Failed::at(&leg))?;
    if let Some(decode) = decode {
        let (proxy, request) = (proxy.clone(), request.clone());
        let prefilling = async move { run(&proxy, &mut leg, &request, prefill).await.map(drop) };
        return Ok(Prefilled::Decode(decode, Some(Box::pin(prefilling))));
    }
    let answer = run(proxy, &mut leg, request, prefill).await;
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
    proxy: &Proxy,
    leg: &mut Leg,
    request: &ClientRequest,
    outgoing: Outgoing,
) -> Result<Bytes, Failed> {
    let sent = Instant::now();
    let mut relay = Relay::new(outgoing.route, false);
    let (head, reply) = proxy.send(leg, request, outgoing).await?;
    let awaited = Awaited::Whole(proxy.settings.answer_timeout);
    let body = within(leg, awaited, sent, proxy.read_whole(reply)).await.map_err(Failed::at(leg))?;
    let error = if headers::is_stream(&head.headers) {
        relay.push(&body).err().or(relay.stream.error.take())
    } else if let Step::Error(failure) = relay.stream.watcher.read(&body) {
        Some(failure)
    } else {
        None
    };
    if let Some(failure) = error {
        let answer = (failure.fault == Fault::Refused).then(|| Piece::whole(head, body).into());
        return Err(Failed { answer, ..Failed::at(leg)(failure) });
    }
    leg.compare(relay.usage(), relay.stream.outputs);
    leg.note_output(Instant::now());
    leg.report(Outcome::Success);
    Ok(body)
}
