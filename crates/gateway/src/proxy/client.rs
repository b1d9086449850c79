//! A client's request, and the way to its connection.

use async_fn_stream::{TryStreamEmitter, try_fn_stream};
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::http::response::Parts;
use hyper::http::uri::PathAndQuery;
use hyper::{HeaderMap, Method};
use kvatlas_wire::Route;

use crate::error::{ApiError, Code};
use crate::request::ParsedRequest;

pub(super) struct ClientRequest {
    /// By which its answer is read.
    pub(super) route: Route,
    pub(super) method: Method,
    pub(super) target: PathAndQuery,
    pub(super) headers: HeaderMap,
    /// An engine's API key may not guard its route.
    pub(super) needs_key_check: bool,
    pub(super) parsed: ParsedRequest,
}

impl ClientRequest {
    /// For a request that will not be sent again.
    pub(super) fn without_prompt(&self) -> Self {
        Self {
            route: self.route,
            method: self.method.clone(),
            target: PathAndQuery::from_static("/"),
            headers: HeaderMap::new(),
            needs_key_check: false,
            parsed: ParsedRequest::default(),
        }
    }
}

/// Of an answer. The first has its head.
pub(super) struct Piece {
    pub(super) head: Option<Parts>,
    pub(super) data: Bytes,
    pub(super) is_last: bool,
}

impl Piece {
    pub(super) fn whole(head: Parts, data: Bytes) -> Self {
        Self { head: Some(head), data, is_last: true }
    }
}

pub(super) type Client = TryStreamEmitter<Piece, ApiError>;

/// The client's connection polls `write`, so when the client leaves it is dropped, and all that it holds with it.
pub(super) async fn respond<F>(write: impl FnOnce(Client) -> F) -> Result<Response, ApiError>
where
    F: Future<Output = Result<(), ApiError>> + Send + 'static,
{
    let mut pieces = Box::pin(try_fn_stream(write));
    let Some(Piece { head: Some(head), data, is_last }) = pieces.try_next().await? else {
        return Err(Code::Internal.with("the answer has no head"));
    };
    let all =
        |first| stream::iter([Ok(first)]).chain(pieces.map_ok(|piece| piece.data).map_err(|it| it.message));
    Ok(Response::from_parts(head, if is_last { data.into() } else { Body::from_stream(all(data)) }))
}
