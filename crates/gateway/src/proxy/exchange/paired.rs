//! An attempt with a prefill leg.

use std::pin::Pin;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::CONTENT_TYPE;
use kvatlas_dispatcher::leg::Leg;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_engines::transfer::{self, HandOver, Opening, Pair};
use kvatlas_openai::{Events, Failure, Fault, Members, Watcher};

use super::{Exchange, State, failed, refusal, within};
use crate::proxy::headers;
use crate::proxy::sending;

/// With the worker's name, and its answer if that is an error.
pub(super) type PrefillFailure = (String, Failure, Option<Response>);
/// A prefill leg that runs beside its decode leg.
pub(super) type Prefilling = Pin<Box<dyn Future<Output = Result<Bytes, PrefillFailure>> + Send>>;

impl Exchange {
    /// Gives the state in which the decode leg is to be sent, or that of a failure.
    pub(super) async fn prefill(&mut self, mut prefill: Leg, decode: Leg, outgoing: Outgoing) -> State {
        let (proxy, identity, url) =
            (self.proxy.clone(), prefill.identity().clone(), prefill.url().unwrap_or_default().to_owned());
        let Ok(request) = serde_json::from_slice::<Members>(&outgoing.body) else {
            return self.give_up("the request cannot be read");
        };
        let pair = Pair {
            operation: outgoing.operation,
            request: &request,
            settings: &proxy.settings.transfer,
            prefill: &identity,
            prefill_url: &url,
            prefill_rank: prefill.rank(),
            earlier_turn: self
                .may_fetch
                .then(|| proxy.warming.earlier_turn(&proxy, &self.incoming, &mut prefill))
                .flatten(),
        };
        let (flow, opening) =
            match transfer::transfer_of(identity.engine).and_then(|flow| Ok((flow, flow.open(&pair)?))) {
                Ok(opened) => opened,
                Err(failure) => return failed(&prefill, failure),
            };
        let (Opening { prefill: first, decode: second }, name) = (opening, prefill.worker().to_owned());
        let prefilling =
            Box::pin(run(prefill, first, self.incoming.headers.clone(), proxy.settings.answer_timeout));
        if let Some(second) = second {
            self.prefilling = Some(prefilling);
            return State::Booked(decode.into(), second);
        }
        let answer = prefilling.await;
        if pair.earlier_turn.is_some() {
            proxy.warming.count_fetch(answer.is_ok());
            // That may be no fault of the worker's, and must not cost the client an attempt.
            if answer.is_err() {
                (self.attempts, self.may_fetch) = (self.attempts - 1, false);
                return State::Ready;
            }
        }
        let answer = match answer {
            Ok(answer) => serde_json::from_slice(&answer).unwrap_or_default(),
            Err(failure) => return self.prefill_failed(failure),
        };
        match flow.hand_over(&pair, answer) {
            Ok(HandOver::Decode(second)) => State::Booked(decode.into(), second),
            Ok(HandOver::Complete { .. }) if self.has_begun => {
                State::Failed(name, Fault::Malformed.with("it began anew"))
            }
            Ok(HandOver::Complete { body, is_stream }) => {
                let mut response = (
                    [(CONTENT_TYPE, if is_stream { "text/event-stream" } else { "application/json" })],
                    body,
                )
                    .into_response();
                sending::describe(&decode, &self.incoming, &proxy.settings, response.headers_mut());
                self.whole = Some(Ok(response));
                self.succeed(None)
            }
            Err(failure) => State::Failed(name, failure),
        }
    }

    pub(super) fn prefill_failed(&mut self, (worker, failure, response): PrefillFailure) -> State {
        self.whole = response.map(Ok).or(self.whole.take());
        State::Failed(worker, failure)
    }
}

async fn run(
    mut leg: Leg,
    outgoing: Outgoing,
    headers: HeaderMap,
    patience: std::time::Duration,
) -> Result<Bytes, PrefillFailure> {
    let answer = within(patience, async {
        let (head, reply) = sending::send(&leg, outgoing, &headers).await?;
        Ok((head, reply.whole().await?))
    });
    let ((head, body), mut watcher) =
        (answer.await.map_err(|failure| (leg.worker().into(), failure, None))?, Watcher::default());
    if !head.status.is_success() {
        let failure = refusal(head.status, &body);
        return Err((
            leg.worker().into(),
            failure,
            Some((head.status, headers::for_client(head.headers), body).into_response()),
        ));
    }
    let read = if headers::is_stream(&head.headers) {
        read_stream(&mut watcher, &body)
    } else {
        watcher.read(&body)
    };
    read.map_err(|failure| (leg.worker().into(), failure, None))?;
    leg.note_first_token();
    leg.compare(watcher.usage);
    Ok(body)
}

fn read_stream(watcher: &mut Watcher, body: &[u8]) -> Result<(), Failure> {
    let mut events = Events::default();
    events.push(body)?;
    while let Some(event) = events.pop() {
        watcher.take(event, &mut Vec::new())?;
    }
    Ok(())
}
