//! `GET /openapi.json`, gathered from the handlers.

use axum::Json;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use super::{dynamo, metrics, route, score, snapshot, status, tokenize, workers};
use crate::error::{ApiError, ErrorBody};

#[derive(OpenApi)]
#[openapi(
    info(title = "kvatlas", description = "How many tokens of a prompt each LLM worker has cached."),
    paths(
        score::score,
        route::route,
        tokenize::tokenize,
        route::first_token,
        route::release,
        workers::list,
        workers::register,
        workers::remove,
        workers::reset,
        snapshot::snapshot,
        status::status,
        status::page,
        dynamo::instances::register,
        dynamo::instances::unregister,
        dynamo::instances::list,
        dynamo::query::by_tokens,
        dynamo::query::by_hashes,
        dynamo::health,
        super::healthz,
        super::readyz,
        metrics::metrics,
        openapi
    ),
    components(schemas(ErrorBody)),
    security(("token" = []), ())
)]
struct Document;

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI"), ApiError))]
pub(super) async fn openapi() -> Json<utoipa::openapi::OpenApi> {
    let mut document = Document::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    Json(document)
}
