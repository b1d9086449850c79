//! Which headers pass the proxy, and those that it adds.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use kvatlas_engines::steering::is_steering_header;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::intake::Intake;

pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static(crate::intake::REQUEST_ID);

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade" | "content-length"
    ) || name.starts_with("proxy-")
}

fn remove(headers: &mut HeaderMap, is_unwanted: impl Fn(&str, &HeaderValue) -> bool) {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|it| it.to_str().ok())
        .flat_map(|it| it.split(','));
    let listed = listed.filter_map(|name| name.trim().parse().ok());
    let known = headers
        .iter()
        .filter(|(name, value)| is_hop_by_hop(name.as_str()) || is_unwanted(name.as_str(), value));
    let known = known.map(|(name, _)| name.clone());
    for name in listed.chain(known).collect::<Vec<HeaderName>>() {
        headers.remove(name);
    }
}

/// Answers are read on their way, and so must not be compressed.
pub(super) fn for_worker(mut headers: HeaderMap, intake: &Intake) -> HeaderMap {
    remove(&mut headers, |name, value| {
        is_steering_header(name, value.as_bytes())
            || intake.is_forged_priority(name)
            || matches!(name, "host" | "expect" | "accept-encoding")
    });
    headers
}

pub(super) fn for_client(mut headers: HeaderMap) -> HeaderMap {
    remove(&mut headers, |name, _| name.starts_with("x-kvatlas-"));
    headers
}

/// The client's own, or a new one.
pub(super) fn request_id(headers: &HeaderMap) -> HeaderValue {
    // A copy, since the client's would keep the whole buffer in which it was read.
    let given = headers.get(REQUEST_ID).and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
    given.or_else(|| crate::intake::new_request_id().try_into().ok()).unwrap_or(HeaderValue::from_static(""))
}

pub(super) fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"))
}

/// As on Ollama's routes.
pub(super) fn is_stream_of_lines(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/x-ndjson"))
}

/// What is not plain ASCII is percent-encoded.
pub(super) fn text(text: &str) -> HeaderValue {
    const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    utf8_percent_encode(text, ENCODED).to_string().try_into().unwrap_or(HeaderValue::from_static(""))
}
