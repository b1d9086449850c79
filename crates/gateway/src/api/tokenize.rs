//! `POST /v1/tokenize`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use kvatlas_dispatcher::text::{Source, Tokenized};
use kvatlas_fleet::MediaItem;
use kvatlas_prompt::Shortfall;
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;
use super::score::{ScoreRequest, tokenize_text};
use crate::body::{self, MAX_JSON_BYTES};
use crate::error::{ApiError, Code};

/// Long enough for a first request to download the tokenizer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, ToSchema)]
pub(super) struct TokenizeAnswer {
    token_ids: Vec<u32>,
    /// `harmony`, or `render` or `tokenize_route` for ids from a worker. Absent for the model's tokenizer and template.
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<&'static str>,
    /// The prompt's media, as `/v1/score` takes them. Absent if it has none whose place is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Option<Vec<Object>>)]
    mm: Vec<MediaItem>,
    /// `reason` and `message`, if the ids are only the start of the prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    fallback: Option<Shortfall>,
}

/// The ids that a text or chat is scored as.
///
/// The body is that of `/v1/score`, with `prompt` or `messages`.
#[utoipa::path(post, path = "/v1/tokenize", request_body = ScoreRequest,
    responses((status = 200, description = "The ids", body = TokenizeAnswer), ApiError))]
pub(super) async fn tokenize(
    State(shared): State<Arc<Shared>>,
    body: Body,
) -> Result<Json<TokenizeAnswer>, ApiError> {
    let (request, members) =
        ScoreRequest::from_json(body::read(&shared.memory, body, MAX_JSON_BYTES).await?, &mut Vec::new())?;
    let route =
        request.text_route()?.ok_or_else(|| Code::InvalidRequest.with("give `prompt` or `messages`"))?;
    let Tokenized { ids, media, shortfall, source, .. } =
        tokenize_text(&shared, &request.model, route, members, Some(PATIENCE)).await?;
    let source = (source != Source::Tokenizer).then(|| source.into());
    Ok(Json(TokenizeAnswer { token_ids: ids, source, mm: media, fallback: shortfall }))
}
