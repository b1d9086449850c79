//! Sending a leg to its worker, and telling the client about it.

use hyper::http::response::Parts;
use hyper::{HeaderMap, Method};
use kvatlas_dispatcher::leg::Leg;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_openai::{Failure, Fault};
use kvatlas_route::Contact;

use super::incoming::ClientRequest;
use super::upstream::{Call, Reply};
use super::{ProxySettings, headers};

pub(super) async fn send(
    leg: &Leg,
    outgoing: Outgoing,
    headers: &HeaderMap,
) -> Result<(Parts, Reply), Failure> {
    let signed = outgoing.signature.map(|(name, signature)| {
        let mut headers = headers.clone();
        headers.insert(name, signature);
        headers
    });
    let (headers, path) = (signed.as_ref().unwrap_or(headers), outgoing.operation.path());
    let sent = Call {
        url: leg.url().unwrap_or_default(),
        method: Method::POST,
        path,
        headers,
        rank: leg.rank(),
        body: outgoing.body,
    }
    .send()
    .await;
    if let Err(Failure { fault: Fault::Unreachable, detail }) = &sent
        && let Some(worker) = leg.registry.get(leg.worker())
    {
        worker.note_contact(Contact::Failing, Some(format!("the proxy cannot connect: {detail}")));
    }
    sent
}

/// Only for a success, since a client that the engine refuses must not learn what is cached.
pub(super) fn describe(leg: &Leg, incoming: &ClientRequest, settings: &ProxySettings, to: &mut HeaderMap) {
    to.insert("x-kvatlas-worker", headers::text(leg.worker()));
    to.insert("x-kvatlas-rank", leg.decision.stream.rank().into());
    if settings.reveals_hits {
        let hit = leg.prefilled_by.as_ref().map_or(leg.decision.cached_tokens, |it| it.1);
        to.insert("x-kvatlas-cached-tokens", hit.into());
    }
    if let Some((worker, _)) = &leg.prefilled_by {
        to.insert("x-kvatlas-prefill-worker", headers::text(worker));
    }
    if let Some(shortfall) = &incoming.parsed.prompt.shortfall {
        to.insert("x-kvatlas-fallback", headers::text(shortfall.reason.name()));
    }
}
