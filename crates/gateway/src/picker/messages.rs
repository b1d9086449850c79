//! Reading and writing the messages of ext_proc.

use std::collections::HashMap;

use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, HeaderValueOption, Metadata};
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::body_mutation::Mutation;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HttpHeaders, ImmediateResponse,
    ProcessingResponse, StreamedBodyResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Struct, Value};
use hyper::HeaderMap;
use hyper::header::HeaderName;
use kvatlas_dispatcher::trace::{TRACEPARENT, TRACESTATE};
use kvatlas_engines::steering::is_steering_header;
use kvatlas_wire::{Refusal, Route};

use crate::error::{ApiError, Code};
use crate::intake::{Intake, KEY_HEADERS};

pub(super) const DESTINATION: &str = "x-gateway-destination-endpoint";
const BALANCER: &str = "envoy.lb";

/// How the gateway passes a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum BodyMode {
    /// Not at all.
    None,
    /// In pieces, while it also goes on to its destination.
    Streamed,
    /// Whole, once the headers have been answered.
    Buffered,
    /// In pieces. Only what is sent back goes on.
    FullDuplex,
}

impl BodyMode {
    pub(super) fn shows_pieces(self) -> bool {
        matches!(self, Self::Streamed | Self::FullDuplex)
    }

    pub(super) fn of_envoy(mode: BodySendMode) -> Self {
        match mode {
            BodySendMode::None => Self::None,
            BodySendMode::Streamed => Self::Streamed,
            BodySendMode::Buffered | BodySendMode::BufferedPartial => Self::Buffered,
            BodySendMode::FullDuplexStreamed | BodySendMode::Grpc => Self::FullDuplex,
        }
    }
}

fn all(headers: &HttpHeaders) -> impl Iterator<Item = &HeaderValue> {
    headers.headers.iter().flat_map(|map| &map.headers)
}

fn value(header: &HeaderValue) -> &[u8] {
    if header.raw_value.is_empty() { header.value.as_bytes() } else { &header.raw_value }
}

/// Empty if it is absent.
pub(super) fn header<'a>(headers: &'a HttpHeaders, name: &str) -> &'a str {
    let found = all(headers).find(|it| it.key.eq_ignore_ascii_case(name));
    found.and_then(|it| str::from_utf8(value(it)).ok()).unwrap_or_default()
}

pub(super) fn last_header<'a>(headers: &'a HttpHeaders, name: &str) -> Option<&'a [u8]> {
    all(headers).filter(|it| it.key.eq_ignore_ascii_case(name)).last().map(value)
}

/// Those by which a body is read, and those with which a worker can be asked in the client's name.
pub(super) fn kept_headers(headers: &HttpHeaders) -> HeaderMap {
    let kept = |name| {
        Some((
            HeaderName::from_static(name),
            Some(header(headers, name)).filter(|it| !it.is_empty())?.parse().ok()?,
        ))
    };
    KEY_HEADERS
        .into_iter()
        .chain(["content-type", "content-encoding", TRACEPARENT, TRACESTATE])
        .filter_map(kept)
        .collect()
}

/// Those of a client's headers that only a router may set.
pub(super) fn forged_headers(headers: &HttpHeaders, intake: &Intake) -> Vec<String> {
    let named = all(headers).map(|it| (it.key.to_ascii_lowercase(), value(it)));
    let forged = named.filter(|(name, value)| {
        name.starts_with(DESTINATION) || is_steering_header(name, value) || intake.is_forged_priority(name)
    });
    forged.map(|(name, _)| name).collect()
}

fn field<'a>(metadata: Option<&'a Metadata>, namespace: &str, key: &str) -> Option<&'a Value> {
    metadata?.filter_metadata.get(namespace)?.fields.get(key)
}

/// The endpoints in a list, or in a string with commas.
fn endpoints(value: &Value) -> Vec<&str> {
    match &value.kind {
        Some(Kind::ListValue(list)) => list.values.iter().flat_map(endpoints).collect(),
        Some(Kind::StringValue(text)) => text.split(',').map(str::trim).collect(),
        _ => Vec::new(),
    }
}

pub(super) fn subset(metadata: Option<&Metadata>) -> Option<Vec<&str>> {
    field(metadata, "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset").map(endpoints)
}

pub(super) fn served(metadata: Option<&Metadata>) -> Option<&str> {
    endpoints(field(metadata, BALANCER, "x-gateway-destination-endpoint-served")?).pop()
}

pub(super) fn reply(response: Response) -> ProcessingResponse {
    ProcessingResponse { response: Some(response), ..Default::default() }
}

pub(super) fn destination_metadata(destination: &str) -> Struct {
    let only =
        |key: &str, kind| Struct { fields: HashMap::from([(key.to_owned(), Value { kind: Some(kind) })]) };
    only(BALANCER, Kind::StructValue(only(DESTINATION, Kind::StringValue(destination.to_owned()))))
}

pub(super) fn mutation(set: Vec<(&str, String)>, mut remove_headers: Vec<String>) -> HeaderMutation {
    remove_headers.retain(|name| set.iter().all(|(other, _)| other != name));
    let overwrite = |(name, value): (&str, String)| HeaderValueOption {
        header: Some(HeaderValue { key: name.to_owned(), raw_value: value.into(), ..Default::default() }),
        append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
        ..Default::default()
    };
    HeaderMutation { set_headers: set.into_iter().map(overwrite).collect(), remove_headers }
}

pub(super) fn echo(body: Vec<u8>, end_of_stream: bool) -> BodyResponse {
    let piece =
        Mutation::StreamedResponse(StreamedBodyResponse { body, end_of_stream, ..Default::default() });
    let body_mutation = Some(BodyMutation { mutation: Some(piece) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..Default::default() }) }
}

/// Has the gateway send on this in place of the piece that it showed. That may be nothing.
pub(super) fn replacement(body: Vec<u8>) -> Option<BodyMutation> {
    let mutation = if body.is_empty() { Mutation::ClearBody(true) } else { Mutation::Body(body) };
    Some(BodyMutation { mutation: Some(mutation) })
}

pub(super) fn refusal(error: ApiError, route: Route) -> ProcessingResponse {
    // The protocol's word for a request that is shed.
    let status = if error.code == Code::Overloaded { 429 } else { error.code.status().as_u16() };
    let body = route.error_body(Refusal { status, ..error.as_refusal() });
    let retry_after = error.code.retry_after().map(|seconds| ("retry-after", seconds.to_owned()));
    let headers = [("content-type", "application/json".to_owned())].into_iter().chain(retry_after).collect();
    reply(Response::ImmediateResponse(ImmediateResponse {
        status: Some(HttpStatus { code: status.into() }),
        headers: Some(mutation(headers, Vec::new())),
        details: format!("kvatlas_{}", error.code.name()),
        body: body.to_string().into(),
        ..Default::default()
    }))
}
