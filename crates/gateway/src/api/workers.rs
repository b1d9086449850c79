//! The routes under `/v1/workers`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use kvatlas_diagnosis::WorkerList;
use kvatlas_dispatcher::worker::Origin;
use kvatlas_engines::WorkerSpec;

use super::Shared;
use crate::body::{self, parse_object};
use crate::error::{ApiError, Code};

pub(super) const MAX_SPEC_BYTES: usize = 64 << 10;

type Name = Result<Path<String>, PathRejection>;

/// List every stream.
#[utoipa::path(get, path = "/v1/workers", responses((status = 200, description = "By name", body = WorkerList), ApiError))]
pub(super) async fn list(State(shared): State<Arc<Shared>>) -> Json<WorkerList> {
    Json(WorkerList::of(&shared.registry))
}

/// Register a worker.
///
/// Returns at once, whether or not the engine can be reached. Repeating it keeps the worker's blocks.
#[utoipa::path(put, path = "/v1/workers/{name}", params(("name" = String, Path)), request_body = WorkerSpec,
    responses((status = 200, description = "The worker's streams", body = WorkerList), ApiError))]
pub(super) async fn register(
    State(shared): State<Arc<Shared>>,
    name: Name,
    body: Body,
) -> Result<Json<WorkerList>, ApiError> {
    let spec: WorkerSpec = parse_object(&body::read(&shared.memory, body, MAX_SPEC_BYTES).await?)?;
    let name = changeable(&shared, name)?;
    spec.check_as_written(&name).map_err(|error| Code::InvalidRequest.with(error))?;
    let worker = shared.registry.register(&name, Origin::Api, spec)?;
    Ok(Json(WorkerList::of_one(&worker, &shared.registry)))
}

/// Forget a worker.
#[utoipa::path(delete, path = "/v1/workers/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone"), ApiError))]
pub(super) async fn remove(State(shared): State<Arc<Shared>>, name: Name) -> Result<StatusCode, ApiError> {
    let name = changeable(&shared, name)?;
    // A snapshot that is still being read could bring it back.
    shared.registry.readiness.restored().await;
    shared.registry.remove(&name).then_some(StatusCode::NO_CONTENT).ok_or_else(|| unknown(&name))
}

/// Forget a worker's blocks.
///
/// For an engine that has emptied its cache without saying so. Its streams become partial.
#[utoipa::path(delete, path = "/v1/workers/{name}/blocks", params(("name" = String, Path)),
    responses((status = 204, description = "They are gone"), ApiError))]
pub(super) async fn reset(State(shared): State<Arc<Shared>>, name: Name) -> Result<StatusCode, ApiError> {
    let name = text_of(name)?;
    shared.registry.readiness.restored().await;
    let worker = shared.registry.get(&name).ok_or_else(|| unknown(&name))?;
    worker.streams().iter().for_each(|stream| stream.reset());
    Ok(StatusCode::NO_CONTENT)
}

fn text_of(name: Name) -> Result<String, ApiError> {
    name.map(|Path(name)| name).map_err(|_| Code::InvalidRequest.with("the worker's name is not UTF-8"))
}

fn changeable(shared: &Shared, name: Name) -> Result<String, ApiError> {
    let name = text_of(name)?;
    if shared.registry.get(&name).is_some_and(|worker| worker.origin() == Origin::Kubernetes) {
        return Err(Code::InvalidRequest.with(format!("the worker {name:?} follows its pod; change that")));
    }
    Ok(name)
}

fn unknown(name: &str) -> ApiError {
    Code::UnknownWorker.with(format!("there is no worker {name:?}"))
}
