//! Connections to workers.
//!
//! Each thread keeps its own, so that a request never changes threads. Dropping a reply before
//! its end closes the connection, which is how engines learn that a request is cancelled.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Collected, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::HeaderMap;
use hyper::http::response::Parts;
use hyper::{Method, Request};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kvatlas_dispatcher::Leg;
use kvatlas_engines::steering::RANK_HEADER;
use kvatlas_engines::transfer::Outgoing;
use kvatlas_engines::url::{CONNECT_TIMEOUT, IDLE_LIMIT, root_cause};
use kvatlas_route::Contact;
use kvatlas_wire::{Failure, Fault, Watcher};
use tokio::time::timeout;

use super::client::Piece;
use super::headers;

const MAX_WHOLE_BYTES: usize = 256 << 20;

thread_local! {
    static CLIENT: Client<TimeoutConnector<HttpConnector>, Full<Bytes>> = {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        // The connector's own limit would leave out the lookup of the name.
        let mut connector = TimeoutConnector::new(connector);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_idle_timeout(IDLE_LIMIT).pool_timer(TokioTimer::new()).build(connector)
    };
}

/// An attempt that has failed.
pub(super) struct Failed {
    pub(super) worker: String,
    pub(super) failure: Failure,
    /// The worker's own answer, if that has an error's status.
    pub(super) answer: Option<Box<Piece>>,
}

impl Failed {
    pub(super) fn at(leg: &Leg) -> impl FnOnce(Failure) -> Self {
        |failure| Self { worker: leg.worker().into(), failure, answer: None }
    }
}

pub(super) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(patience, work).await.unwrap_or_else(|_| Err(Fault::Stalled.with("nothing came in time")))
}

/// Gives the start of an answer whose status is a success.
pub(super) async fn send(
    leg: &Leg,
    outgoing: Outgoing,
    headers: &HeaderMap,
    patience: Duration,
) -> Result<(Parts, Reply), Failed> {
    let mut headers = headers.clone();
    for (name, value) in
        leg.rank().map(|rank| (RANK_HEADER, rank.into())).into_iter().chain(outgoing.signature)
    {
        headers.insert(name, value);
    }
    let url = [leg.url().unwrap_or_default(), outgoing.route.path()].concat();
    let sent = within(patience, call(Method::POST, url, headers, outgoing.body.to_bytes())).await;
    if let Err(Failure { fault: Fault::Unreachable, detail }) = &sent
        && let Some(worker) = leg.registry.get(leg.worker())
    {
        worker.note_contact(Contact::Failing, Some(format!("the proxy cannot connect: {detail}")));
    }
    let (head, reply) = sent.map_err(Failed::at(leg))?;
    if head.status.is_success() {
        return Ok((head, reply));
    }
    let body = within(patience, reply.whole()).await.map_err(Failed::at(leg))?;
    let words =
        Watcher::usage_of(&body).err().map(|failure| format!(": {}", failure.detail)).unwrap_or_default();
    let failure = Fault::of_status(head.status.as_u16()).with(format!("it answers {}{words}", head.status));
    Err(Failed { answer: Some(Piece::whole(head, body).into()), ..Failed::at(leg)(failure) })
}

/// The head is as a client may get it.
pub(super) async fn call(
    method: Method,
    url: String,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(Parts, Reply), Failure> {
    let mut request = Request::new(Full::new(body));
    *request.method_mut() = method;
    *request.uri_mut() = url.try_into().map_err(|error| Fault::Unreachable.with(error))?;
    *request.headers_mut() = headers;
    let response = CLIENT.with(|client| client.request(request)).await.map_err(|error| {
        if error.is_connect() { Fault::Unreachable } else { Fault::Broken }.with(root_cause(&error))
    })?;
    let (theirs, body) = response.into_parts();
    let (mut head, ()) = hyper::Response::new(()).into_parts();
    head.status = theirs.status;
    head.headers = headers::for_client(theirs.headers);
    Ok((head, Reply(body)))
}

pub(super) struct Reply(Incoming);

impl Reply {
    /// `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(frame) = self.0.frame().await {
            if let Ok(data) = frame.map_err(|error| Fault::Broken.with(root_cause(&error)))?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    pub(super) async fn whole(self) -> Result<Bytes, Failure> {
        let collected = Limited::new(self.0, MAX_WHOLE_BYTES).collect().await;
        collected.map(Collected::to_bytes).map_err(|error| {
            if error.is::<LengthLimitError>() { Fault::Malformed } else { Fault::Broken }
                .with(root_cause(&*error))
        })
    }
}
