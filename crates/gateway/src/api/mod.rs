//! The HTTP API, which `docs/api.md` describes.

mod access;
mod dynamo;
mod groups;
mod metrics;
mod openapi;
mod route;
mod score;
mod snapshot;
mod status;
mod tokenize;
mod workers;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use kvatlas_dispatcher::counters::Page;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::text::Text;
use tokio::sync::Semaphore;

pub(crate) use self::access::Access;
use self::metrics::Metrics;
use crate::body::BodyBudget;
use crate::error::{ApiError, Code};
use crate::http::Handler;

const BODY_BUDGET_BYTES: usize = 256 << 20;

pub(crate) struct Api {
    shared: Arc<Shared>,
    router: TowerToHyperService<Router>,
    access: Access,
}

struct Shared {
    registry: Arc<Registry>,
    text: Arc<Text>,
    metrics: Metrics,
    bodies: BodyBudget,
    snapshots: Arc<Semaphore>,
    dynamo: dynamo::Directory,
}

impl Api {
    pub(crate) fn new(registry: Arc<Registry>, text: Arc<Text>, page: Page, access: Access) -> Self {
        let (metrics, snapshots) =
            (Metrics::new(registry.clone(), page), Semaphore::new(snapshot::MAX_AT_ONCE));
        let shared = Arc::new(Shared {
            registry,
            text,
            metrics,
            bodies: BodyBudget::new(BODY_BUDGET_BYTES),
            snapshots: snapshots.into(),
            dynamo: dynamo::Directory::default(),
        });
        let router = Router::new()
            .route("/v1/score", post(score::score))
            .route("/v1/route", post(route::route))
            .route("/v1/tokenize", post(tokenize::tokenize))
            .route("/v1/leases/{id}/first-token", post(route::first_token))
            .route("/v1/leases/{id}", delete(route::release))
            .route("/v1/workers", get(workers::list))
            .route("/v1/workers/{name}", put(workers::register).delete(workers::remove))
            .route("/v1/workers/{name}/blocks", delete(workers::reset))
            .route("/v1/snapshot", get(snapshot::snapshot))
            .route("/v1/status", get(status::status))
            .route("/", get(status::page))
            .route("/register", post(dynamo::instances::register))
            .route("/unregister", post(dynamo::instances::unregister))
            .route("/workers", get(dynamo::instances::list))
            .route("/query", post(dynamo::query::by_tokens))
            .route("/query_by_hash", post(dynamo::query::by_hashes))
            .route("/health", get(dynamo::health))
            .route("/healthz", get(healthz))
            .route("/readyz", get(readyz))
            .route("/metrics", get(metrics::metrics))
            .route("/openapi.json", get(openapi::openapi))
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .with_state(shared.clone());
        Self { shared, router: TowerToHyperService::new(router), access }
    }
}

impl Handler for Api {
    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response {
        // Probes and a browser's first request carry no credentials, and learn nothing.
        let is_open = matches!(request.uri().path(), "/" | "/health" | "/healthz" | "/readyz");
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

impl Shared {
    fn require_warm(&self) -> Result<(), ApiError> {
        let is_restored = self.registry.is_restored();
        is_restored.then_some(()).ok_or_else(ApiError::warming_up)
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
    shared.registry.obstacle().map_or(Ok("ok\n"), |why| Err(Code::WarmingUp.with(why)))
}

async fn no_route(uri: Uri) -> ApiError {
    Code::UnknownRoute.with(format!("there is no route {}; /openapi.json lists them", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    Code::WrongMethod.with(format!("{} does not take {method}", uri.path()))
}
