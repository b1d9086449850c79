//! A client's request, read once for all its attempts.

use axum::body::Body;
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request};
use kvatlas_openai::{Members, Operation};

use super::{Proxy, headers};
use crate::body::{MAX_JSON_BYTES, parse_object};
use crate::error::ApiError;
use crate::request::{ParsedRequest, Screened};

pub(super) struct ClientRequest {
    pub(super) operation: Operation,
    pub(super) headers: HeaderMap,
    /// The client's own bytes, unless a field had to change.
    pub(super) body: Bytes,
    pub(super) parsed: ParsedRequest,
}

impl ClientRequest {
    pub(super) async fn read(
        proxy: &Proxy,
        operation: Operation,
        request: Request<Incoming>,
    ) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let mut body = proxy.bodies.read(Body::new(body), MAX_JSON_BYTES).await?;
        let screened = Screened::read(&body, Some(operation), &proxy.registry)?;
        let mut parsed = screened.parsed?;
        screened.body.into_iter().for_each(|screened| body.replace(screened));
        let body = Bytes::from_owner(body);
        parsed.tokenize(&body, operation, &proxy.registry, &proxy.text).await?;
        Ok(Self { operation, headers: headers::for_worker(head.headers), body, parsed })
    }

    pub(super) fn members(&self) -> Result<Members<'_>, ApiError> {
        parse_object(&self.body)
    }
}
