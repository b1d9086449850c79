//! The routes of Dynamo's standalone indexer. `docs/dynamo.md` lists where they differ.

pub(super) mod instances;
pub(super) mod query;

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use kvatlas_dispatcher::registry::Registry;
use kvatlas_engines::spec::DynamoRank;
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::body::parse_object;
use crate::error::{ApiError, Code};

const DEFAULT_GROUP: &str = "default";

/// An error in Dynamo's shape.
pub(super) struct Refusal(StatusCode, ApiError);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error.code.status(), error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, ApiError { code, message }) = self;
        (status, Extension(code), Json(json!({"error": message}))).into_response()
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Refusal> {
    parse_object(json).map_err(|error| match serde_json::from_slice::<IgnoredAny>(json) {
        Ok(_) => Refusal(StatusCode::UNPROCESSABLE_ENTITY, error),
        Err(_) => error.into(),
    })
}

fn conflict(message: String) -> Refusal {
    Refusal(StatusCode::CONFLICT, Code::InvalidRequest.with(message))
}

/// The workers that came by `/register`. Their registrations are the truth, so that warm starts bring them too.
#[derive(Default)]
pub(super) struct Directory {
    cached: RwLock<Arc<Ranks>>,
    /// Held from the checks of a change until it is made.
    changing: Mutex<()>,
}

#[derive(Default)]
struct Ranks {
    generation: u64,
    /// With their models, by the worker's name.
    all: HashMap<String, (String, DynamoRank)>,
    /// By model and routing group.
    block_sizes: HashMap<(String, String), u32>,
}

impl Directory {
    fn ranks(&self, registry: &Registry) -> Arc<Ranks> {
        let generation = registry.generation();
        let cached = self.cached.read().clone();
        if cached.generation == generation {
            return cached;
        }
        let mut ranks = Ranks { generation, ..Ranks::default() };
        for worker in registry.workers() {
            let Some((model, rank)) = worker.dynamo_rank() else { continue };
            ranks.block_sizes.insert((model.clone(), rank.routing_group.clone()), rank.block_size);
            ranks.all.insert(worker.name.clone(), (model, rank));
        }
        let ranks = Arc::new(ranks);
        *self.cached.write() = ranks.clone();
        ranks
    }
}

/// Dynamo's name for `/healthz`.
#[utoipa::path(get, path = "/health", tag = "dynamo", security(()), responses((status = 200, description = "Empty")))]
pub(super) async fn health() {}
