//! `POST /v1/score`.

mod answer;
mod fields;
mod request;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::trace::{Parent, Span};
use kvatlas_fleet::{Prompt, Scores};
use kvatlas_prompt::{Reason, Shortfall};
use kvatlas_route::Fingerprint;
use kvatlas_wire::{Members, Route};

use self::answer::ScoreAnswer;
pub(super) use self::request::{RawOptions, ScoreRequest};
use super::Shared;
use crate::body::{self, MAX_JSON_BYTES, MAX_TOKENS};
use crate::error::{ApiError, Code};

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
    with_prompt(
        &shared,
        request,
        async |Question { request, prompt, prompt_tokens, shortfall, began, .. }| {
            let write = |mut scores: Scores| {
                let wanted = request.wanted_workers();
                for rows in [&mut scores.rows, &mut scores.likely] {
                    wanted.iter().for_each(|wanted| rows.retain(|row| wanted.contains(row.stream.worker())));
                    rows.truncate(request.limit());
                }
                let best = scores.rows.first().map_or(0, |row| row.hit.total());
                let json =
                    answer::write(prompt_tokens, &scores, &request.unknown_workers(&scores), shortfall);
                shared.metrics.count_score(began.elapsed(), prompt_tokens, best);
                json
            };
            let registry = &shared.registry;
            registry.score(&request.model, prompt, write).map_err(|error| ApiError::of_model(error, registry))
        },
    )
    .await
}

pub(super) struct Question<'a> {
    pub(super) request: &'a ScoreRequest,
    /// What can hit.
    pub(super) prompt: Prompt<'a>,
    /// As far as they are known.
    pub(super) prompt_tokens: usize,
    /// Why only the start of the prompt was scored, and an estimate of the rest.
    pub(super) shortfall: Option<&'a Shortfall>,
    pub(super) unscored_tokens: usize,
    pub(super) content: Option<&'a Fingerprint>,
    pub(super) doubts_ids: bool,
    pub(super) span: &'a Parent,
    /// When the work began, apart from tokenizing.
    pub(super) began: Instant,
}

/// Reads a request and its prompt. `write` gives the answer's JSON.
pub(super) async fn with_prompt(
    shared: &Shared,
    request: Request,
    write: impl AsyncFnOnce(Question) -> Result<Vec<u8>, ApiError>,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let span = Span::of_request(&head.headers, || format!("POST {}", head.uri.path()).into());
    let is_raw = head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| {
        let essence = kind.as_bytes().split(|&byte| byte == b';').next().unwrap_or_default();
        essence.trim_ascii().eq_ignore_ascii_case(b"application/octet-stream")
    });
    let body = body::read(&shared.memory, body, if is_raw { MAX_TOKENS * 4 } else { MAX_JSON_BYTES }).await?;
    if !is_raw && head.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(Code::InvalidRequest.with(
            "a query goes with Content-Type: application/octet-stream; for JSON, put its fields in the body",
        ));
    }
    let mut began = Instant::now();
    let mut ids = TOKENS.take();
    let (mut request, members) = if is_raw {
        (ScoreRequest::from_raw(&head.uri, &body, &mut ids)?, Members::default())
    } else {
        ScoreRequest::from_json(body, &mut ids)?
    };
    request.heed_engine_fields(&members, &shared.registry)?;
    let mut tokenized = Tokenized { ids, ..Tokenized::default() };
    if let Some(route) = request.text_route()? {
        tokenized = Box::pin(span.as_parent().tokenizing(tokenize_text(
            shared,
            &request.model,
            route,
            members,
            None,
        )))
        .await?;
        began = Instant::now();
    }
    let Tokenized { ids, media, unscored_tokens, shortfall, content, is_doubted, .. } = tokenized;
    let media = Some(request.media(ids.len())?).filter(|given| !given.is_empty()).unwrap_or(media);
    let (tokens, media) = if request.is_cached() { (&ids[..], &media[..]) } else { Default::default() };
    let json = write(Question {
        request: &request,
        prompt: Prompt::new(tokens, request.lora_name.as_deref(), request.cache_salt.as_deref(), media),
        prompt_tokens: ids.len(),
        shortfall: shortfall.as_ref(),
        unscored_tokens: unscored_tokens + ids.len() - tokens.len(),
        content: content.as_ref().filter(|_| request.is_cached()),
        doubts_ids: is_doubted,
        span: span.as_parent(),
        began,
    })
    .await?;
    if ids.capacity() <= KEPT_TOKENS {
        TOKENS.set(ids);
    }
    let mut response = Response::new(json.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}

pub(super) async fn tokenize_text(
    Shared { registry, .. }: &Shared,
    model: &str,
    route: Route,
    members: Members,
    patience: Option<Duration>,
) -> Result<Tokenized, ApiError> {
    let model = match registry.fleet.base_model(model) {
        Err(_) if registry.text.sources.contains_key(model) => model.to_owned(),
        known => known.map_err(|error| ApiError::of_model(error, registry))?,
    };
    match registry.tokenize(&model, route, members, patience).await {
        Tokenized { shortfall: Some(Shortfall { reason: Reason::Invalid, message }), .. } => {
            Err(Code::InvalidRequest.with(message))
        }
        tokenized => Ok(tokenized),
    }
}
