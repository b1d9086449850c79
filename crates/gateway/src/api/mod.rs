//! The HTTP API, which `docs/api.md` describes.

mod access;
mod dynamo;
mod idle;
mod metrics;
mod route;
mod score;
mod snapshot;
mod status;
mod tokenize;
mod workers;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use kvatlas_dispatcher::counters::Page;
use kvatlas_dispatcher::registry::Registry;
use tokio::sync::Semaphore;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(crate) use self::access::{Access, bearer_token};
use self::metrics::Metrics;
use crate::connection::Handler;
use crate::error::{ApiError, Code, ErrorBody};
use crate::memory::Budget;
use crate::traffic::Traffic;

pub(crate) struct Api {
    shared: Arc<Shared>,
    router: TowerToHyperService<Router>,
    access: Access,
}

struct Shared {
    registry: Arc<Registry>,
    metrics: Metrics,
    memory: Budget,
    snapshots: Arc<Semaphore>,
    traffic: Arc<Traffic>,
    idle_waits: Semaphore,
    dynamo: dynamo::Directory,
    document: utoipa::openapi::OpenApi,
}

#[derive(OpenApi)]
#[openapi(
    info(title = "kvatlas", description = "How many tokens of a prompt each LLM worker has cached."),
    components(schemas(ErrorBody)),
    security(("token" = []), ())
)]
struct Document;

impl Api {
    pub(crate) fn new(
        registry: Arc<Registry>,
        page: Page,
        memory: Budget,
        traffic: Arc<Traffic>,
        access: Access,
    ) -> Self {
        let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
            .routes(routes!(score::score))
            .routes(routes!(route::route))
            .routes(routes!(tokenize::tokenize))
            .routes(routes!(route::first_token))
            .routes(routes!(route::release))
            .routes(routes!(workers::list))
            .routes(routes!(workers::register, workers::remove))
            .routes(routes!(workers::reset))
            .routes(routes!(snapshot::snapshot))
            .routes(routes!(status::status))
            .routes(routes!(status::page))
            .routes(routes!(dynamo::instances::register))
            .routes(routes!(dynamo::instances::unregister))
            .routes(routes!(dynamo::instances::list))
            .routes(routes!(dynamo::query::by_tokens))
            .routes(routes!(dynamo::query::by_hashes))
            .routes(routes!(dynamo::health))
            .routes(routes!(healthz))
            .routes(routes!(readyz))
            .routes(routes!(idle::idlez))
            .routes(routes!(metrics::metrics))
            .routes(routes!(openapi))
            .split_for_parts();
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", bearer);
        let shared = Arc::new(Shared {
            metrics: Metrics::new(registry.clone(), page),
            registry,
            memory,
            snapshots: Semaphore::new(snapshot::MAX_AT_ONCE).into(),
            traffic,
            idle_waits: Semaphore::new(idle::MAX_AT_ONCE),
            dynamo: dynamo::Directory::default(),
            document,
        });
        let router =
            router.fallback(no_route).method_not_allowed_fallback(wrong_method).with_state(shared.clone());
        Self { shared, router: TowerToHyperService::new(router), access }
    }
}

impl Handler for Api {
    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response {
        // Probes and a browser's first request carry no credentials, and learn nothing.
        let is_open = matches!(request.uri().path(), "/" | "/health" | "/healthz" | "/readyz" | "/idlez");
        let response = match if is_open { Ok(()) } else { self.access.check(request.headers()) } {
            Ok(()) => {
                let Ok(response) = self.router.call(request).await;
                response
            }
            Err(error) if error.code == Code::Unauthorized => {
                ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
            }
            Err(error) => error.into_response(),
        };
        if let Some(&code) = response.extensions().get::<Code>() {
            self.shared.metrics.count_error(code);
        }
        response
    }
}

/// Whether the process is serving.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, description = "It is")))]
async fn healthz() -> (StatusCode, &'static str) {
    (StatusCode::OK, "ok\n")
}

/// Whether the warm start is over, and any pods are listed.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, description = "It is"), ApiError))]
async fn readyz(State(shared): State<Arc<Shared>>) -> Result<&'static str, ApiError> {
    shared.registry.readiness.obstacle().map_or(Ok("ok\n"), |why| Err(Code::WarmingUp.with(why)))
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI"), ApiError))]
async fn openapi(State(shared): State<Arc<Shared>>) -> Response {
    Json(&shared.document).into_response()
}

async fn no_route(uri: Uri) -> ApiError {
    Code::UnknownRoute.with(format!("there is no route {}; /openapi.json lists them", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    Code::WrongMethod.with(format!("{} does not take {method}", uri.path()))
}
