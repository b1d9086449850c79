//! A client's request, read once for all its attempts.

use axum::body::Body;
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request};
use kvatlas_openai::{Members, Operation};

use super::{Proxy, headers};
use crate::body::{MAX_JSON_BYTES, parse_object};
use crate::error::ApiError;
use crate::gist::Gist;
use crate::steering::is_steering_field;

pub(super) struct Asked {
    pub(super) operation: Operation,
    pub(super) headers: HeaderMap,
    /// The client's own bytes, unless a field had to go.
    pub(super) body: Bytes,
    pub(super) gist: Gist,
}

impl Asked {
    pub(super) async fn read(
        proxy: &Proxy,
        operation: Operation,
        request: Request<Incoming>,
    ) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let (mut body, mut steers) = (proxy.bodies.read(Body::new(body), MAX_JSON_BYTES).await?, false);
        let mut gist = Gist::parse(&body, Some(operation), &proxy.registry, |members| {
            steers = members.names().any(is_steering_field);
        })?;
        if steers {
            body.replace(parse_object::<Members>(&body)?.rewrite(is_steering_field, &[]));
        }
        let body = Bytes::from_owner(body);
        gist.tokenize(&body, operation, &proxy.registry, &proxy.text).await?;
        Ok(Self { operation, headers: headers::for_worker(head.headers), body, gist })
    }

    pub(super) fn members(&self) -> Result<Members<'_>, ApiError> {
        parse_object(&self.body)
    }
}
