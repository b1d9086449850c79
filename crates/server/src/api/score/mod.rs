//! `POST /v1/score`.

mod answer;
mod request;
mod token_json;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Uri, header};
use axum::response::Response;
use kvatlas_fleet::{ModelError, Prompt, Scores};

use self::answer::ScoreAnswer;
use self::request::{MAX_JSON_BYTES, MAX_TOKENS};
pub(super) use self::request::{RawOptions, ScoreRequest};
use super::Shared;
use super::error::{ApiError, Code};

/// After a longer prompt, the thread's buffer is given back.
const KEPT_TOKENS: usize = 1 << 19;

thread_local! {
    static TOKENS: RefCell<Vec<u32>> = RefCell::default();
}

/// Score every worker for a prompt.
///
/// An `application/octet-stream` body is the token ids alone, as little-endian u32, with the other
/// fields in the query.
#[utoipa::path(post, path = "/v1/score", params(RawOptions),
    request_body(content((ScoreRequest = "application/json"), ("application/octet-stream"))),
    responses((status = 200, description = "Best first, without the zeros", body = ScoreAnswer), ApiError))]
pub(super) async fn score(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response, ApiError> {
    with_scores(&shared, request, |request, mut scores, began| {
        shared.registry.record(&scores, None);
        if let Some(wanted) = request.wanted_workers() {
            scores.rows.retain(|row| wanted.contains(row.stream.worker()));
        }
        scores.rows.truncate(request.limit());
        let (length, best) =
            (scores.prompt.tokens.len(), scores.rows.first().map_or(0, |row| row.hit.total()));
        let json = answer::write(length, &scores.rows, &request.unknown_workers(&scores));
        shared.metrics.count_score(began.elapsed(), length, best);
        Ok(json)
    })
    .await
}

/// Reads a request and scores its prompt. `write` is told when the work began, and gives the answer's JSON.
pub(super) async fn with_scores(
    shared: &Shared,
    request: Request,
    write: impl FnOnce(&ScoreRequest, Scores, Instant) -> Result<Vec<u8>, ApiError>,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let is_raw = head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| {
        let essence = kind.as_bytes().split(|&byte| byte == b';').next().unwrap_or_default();
        essence.trim_ascii().eq_ignore_ascii_case(b"application/octet-stream")
    });
    if !is_raw && head.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(Code::InvalidRequest.with("a query goes with a binary body; put its fields in the JSON"));
    }
    let body = shared.bodies.read(body, if is_raw { MAX_TOKENS * 4 } else { MAX_JSON_BYTES }).await?;
    let json = TOKENS.with_borrow_mut(|tokens| {
        let outcome = answer(shared, is_raw.then_some(&head.uri), &body, tokens, write);
        if tokens.capacity() > KEPT_TOKENS {
            *tokens = Vec::new();
        }
        outcome
    })?;
    let mut response = Response::new(json.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}

fn answer(
    shared: &Shared,
    raw: Option<&Uri>,
    body: &[u8],
    tokens: &mut Vec<u32>,
    write: impl FnOnce(&ScoreRequest, Scores, Instant) -> Result<Vec<u8>, ApiError>,
) -> Result<Vec<u8>, ApiError> {
    let began = Instant::now();
    let request = match raw {
        Some(uri) => ScoreRequest::from_raw(uri, body, tokens)?,
        None => ScoreRequest::from_json(body, tokens)?,
    };
    let media = request.media(tokens.len())?;
    let (adapter, salt) = (request.lora_name.as_deref(), request.cache_salt.as_deref());
    // Engines treat an empty salt as none.
    let prompt = Prompt { tokens, adapter, salt: salt.filter(|salt| !salt.is_empty()), media: &media };
    let scored = shared.registry.fleet.score(&request.model, prompt, |scores| write(&request, scores, began));
    scored.map_err(|error| match error {
        ModelError::Unknown(_) => {
            shared.require_warm().err().unwrap_or_else(|| Code::UnknownModel.with(error))
        }
        _ => Code::InvalidRequest.with(error),
    })?
}
