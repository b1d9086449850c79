//! Sending a leg to its worker, and telling the client about it.

use bytes::Bytes;
use hyper::header::HeaderValue;
use hyper::http::response::Parts;
use hyper::{HeaderMap, Method};
use kvatlas_openai::{Failure, Fault, Operation};
use kvatlas_route::Contact;

use super::asked::Asked;
use super::upstream::{Call, Reply};
use super::{ProxySettings, headers};
use crate::leg::Leg;

pub(super) struct Outgoing {
    pub(super) operation: Operation,
    pub(super) body: Bytes,
    /// For TensorRT-LLM.
    pub(super) signature: Option<HeaderValue>,
}

impl Outgoing {
    pub(super) fn new(operation: Operation, body: impl Into<Bytes>) -> Self {
        Self { operation, body: body.into(), signature: None }
    }
}

impl Leg {
    pub(super) fn url(&self) -> &str {
        self.decision.profile.url.as_deref().unwrap_or_default()
    }

    pub(super) async fn send(
        &self,
        outgoing: Outgoing,
        headers: &HeaderMap,
    ) -> Result<(Parts, Reply), Failure> {
        let signed = outgoing.signature.map(|signature| {
            let mut headers = headers.clone();
            headers.insert("x-trtllm-disagg-auth", signature);
            headers
        });
        let (headers, path) = (signed.as_ref().unwrap_or(headers), outgoing.operation.path());
        let sent = Call {
            url: self.url(),
            method: Method::POST,
            path,
            headers,
            rank: self.rank(),
            body: outgoing.body,
        }
        .send()
        .await;
        if let Err(Failure { fault: Fault::Unreachable, detail }) = &sent
            && let Some(worker) = self.registry.get(self.worker())
        {
            worker.note_contact(Contact::Failing, Some(format!("the proxy cannot connect: {detail}")));
        }
        sent
    }

    /// Only for a success, since a client that the engine refuses must not learn what is cached.
    pub(super) fn describe(&self, asked: &Asked, settings: &ProxySettings, to: &mut HeaderMap) {
        to.insert("x-kvatlas-worker", headers::text(self.worker()));
        to.insert("x-kvatlas-rank", self.decision.stream.rank().into());
        if settings.reveals_hits {
            let hit = self.prefilled_by.as_ref().map_or(self.decision.cached_tokens, |it| it.1);
            to.insert("x-kvatlas-cached-tokens", hit.into());
        }
        if let Some((worker, _)) = &self.prefilled_by {
            to.insert("x-kvatlas-prefill-worker", headers::text(worker));
        }
        if let Some(shortfall) = &asked.gist.prompt.shortfall {
            to.insert("x-kvatlas-fallback", headers::text(shortfall.reason.name()));
        }
    }
}
