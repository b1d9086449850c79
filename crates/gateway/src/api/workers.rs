//! The routes under `/v1/workers`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_dispatcher::worker::{Origin, Slot, Worker};
use kvatlas_engines::WorkerSpec;
use kvatlas_engines::trtllm::Resolution;
use kvatlas_fleet::{Fleet, Report};
use kvatlas_route::{Health, Load, Role};
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;
use super::groups::{self, Group};
use crate::body::parse_object;
use crate::error::{ApiError, Code};

pub(super) const MAX_SPEC_BYTES: usize = 64 << 10;

type Name = Result<Path<String>, PathRejection>;

#[derive(Serialize, ToSchema)]
pub(super) struct WorkerList {
    /// A row for each stream, and one for a worker whose ranks are not known yet.
    workers: Vec<WorkerRow>,
    /// Only in the list of all workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Group>>,
    /// Also only there: each of `kubernetes`, `store`, `config`, `certificate` and `tokenizer` that is in use, with its fault or null.
    #[serde(skip_serializing_if = "Option::is_none")]
    dependencies: Option<BTreeMap<&'static str, Option<String>>>,
}

impl WorkerList {
    pub(super) fn of(registry: &Registry) -> Self {
        let all = registry.workers();
        Self {
            workers: all.iter().flat_map(|worker| rows(worker, &registry.fleet)).collect(),
            groups: Some(groups::of(&all)),
            dependencies: Some(registry.dependencies.all()),
        }
    }
}

#[derive(Clone, Serialize, ToSchema)]
struct WorkerRow {
    name: String,
    rank: u32,
    /// Null until it is discovered.
    model: Option<String>,
    /// The base models that the engine lists at `/v1/models`.
    listed_models: Vec<String>,
    /// `connecting`, `idle`, `exact`, `partial`, `recovering` or `down`.
    state: &'static str,
    /// The last batch that scores reflect.
    last_seq: Option<u64>,
    /// Blocks held on the GPU.
    blocks: usize,
    /// Tokens in a block, once an event has shown it.
    block_size: Option<u32>,
    offloaded_blocks: usize,
    /// Blocks that wait for an unknown parent.
    orphan_blocks: usize,
    /// What may make scores differ from the engine's although no batch was lost, each with its reason.
    caveats: BTreeMap<&'static str, &'static str>,
    /// Why the stream is not connected, or else what was last lost and why replay fails.
    error: Option<String>,
    /// `request_failed`, `no_route`, `events_off`, `no_model` or `unusable_answer`.
    discovery_fault: Option<&'static str>,
    /// `healthy`, `unconfirmed`, `unheard` or `unhealthy`.
    health: &'static str,
    /// Why its last health check failed.
    health_error: Option<String>,
    /// `leases`, `other_requests` and `queued_tokens`.
    #[schema(value_type = Object)]
    load: Load,
    role: Role,
    /// The hash of its group, if it has a role.
    group: Option<String>,
    transceiver: Option<Resolution>,
    /// Of the whole worker.
    reuse: Reuse,
    /// Losses that made it forget its blocks.
    gaps: u64,
    unreadable_batches: u64,
    hashes: Hashes,
    /// The event socket in use.
    events: Option<String>,
    /// The replay socket in use.
    replay: Option<String>,
    origin: Origin,
    registration: WorkerSpec,
}

/// Counts are in blocks.
#[derive(Clone, Default, Serialize, ToSchema)]
struct Hashes {
    /// Null until it is detected or given.
    algorithm: Option<&'static str>,
    seed: Option<String>,
    verified: u64,
    mismatched: u64,
    unverifiable: u64,
    first_mismatched_batch: Option<u64>,
    /// A worker of the same model that gives equal blocks other hashes.
    differ_from: Option<String>,
}

fn rows(worker: &Worker, fleet: &Fleet) -> Vec<WorkerRow> {
    let view = worker.view();
    let (discovery_fault, discovery_error) = view.discovery_error.unzip();
    let profile = view.identity.profile(&view.spec);
    let undiscovered = WorkerRow {
        name: worker.name.clone(),
        rank: 0,
        model: None,
        listed_models: view.identity.listed_models.clone(),
        state: kvatlas_fleet::State::Connecting.name(),
        last_seq: None,
        blocks: 0,
        block_size: None,
        offloaded_blocks: 0,
        orphan_blocks: 0,
        caveats: BTreeMap::new(),
        error: discovery_error.clone(),
        discovery_fault,
        health: Health::Unheard.name(),
        health_error: view.spec.cordoned.then(|| "it is cordoned".to_owned()).or(view.health_error),
        load: Load::default(),
        role: profile.role,
        group: (profile.role != Role::Both && profile.is_ready()).then(|| groups::hash_of(&profile.compat)),
        transceiver: view.identity.transceiver(&view.spec),
        reuse: *worker.reuse.lock(),
        gaps: 0,
        unreadable_batches: 0,
        hashes: Hashes::default(),
        events: None,
        replay: None,
        origin: view.origin,
        registration: view.spec,
    };
    let row = |Slot { stream, source }: &Slot| {
        let Report {
            rank,
            state,
            last_seq,
            block_size,
            blocks,
            offloaded_blocks,
            orphan_blocks,
            caveats,
            error,
            counters,
            hashes,
            ..
        } = stream.report();
        let (algorithm, seed) = hashes.scheme.unzip();
        let (health, load) = worker.router.standing(stream, Instant::now()).unzip();
        WorkerRow {
            health: health.unwrap_or(Health::Unheard).name(),
            load: load.unwrap_or_default(),
            rank,
            model: Some(stream.model().to_owned()),
            state: state.name(),
            last_seq,
            blocks,
            block_size,
            offloaded_blocks,
            orphan_blocks,
            caveats: caveats.iter().map(|caveat| (caveat.name(), caveat.explanation())).collect(),
            error: error.or(discovery_error.clone()),
            gaps: counters.gaps,
            unreadable_batches: counters.unreadable_batches,
            hashes: Hashes {
                algorithm: algorithm.map(|it| it.name()),
                seed: seed.filter(|seed| !seed.is_empty()),
                verified: hashes.verified,
                mismatched: hashes.mismatched,
                unverifiable: hashes.unverifiable,
                first_mismatched_batch: hashes.first_mismatch.map(|it| it.seq),
                differ_from: fleet.sibling_with_other_hashes(stream).map(|other| other.worker().to_owned()),
            },
            events: source.as_ref().map(|source| source.events.to_string()),
            replay: source.as_ref().and_then(|source| Some(source.replay.as_ref()?.to_string())),
            ..undiscovered.clone()
        }
    };
    if view.slots.is_empty() { vec![undiscovered] } else { view.slots.values().map(row).collect() }
}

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
    let spec: WorkerSpec = parse_object(&shared.bodies.read(body, MAX_SPEC_BYTES).await?)?;
    let name = changeable(&shared, name)?;
    spec.check_as_written(&name).map_err(|error| Code::InvalidRequest.with(error))?;
    let worker = shared.registry.register(&name, Origin::Api, spec)?;
    Ok(Json(WorkerList { workers: rows(&worker, &shared.registry.fleet), groups: None, dependencies: None }))
}

/// Forget a worker.
#[utoipa::path(delete, path = "/v1/workers/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone"), ApiError))]
pub(super) async fn remove(State(shared): State<Arc<Shared>>, name: Name) -> Result<StatusCode, ApiError> {
    let name = changeable(&shared, name)?;
    // A snapshot that is still being read could bring it back.
    shared.registry.restored().await;
    shared.registry.remove_if(&name, |_| true).then_some(StatusCode::NO_CONTENT).ok_or_else(|| unknown(&name))
}

/// Forget a worker's blocks.
///
/// For an engine that has emptied its cache without saying so. Its streams become partial.
#[utoipa::path(delete, path = "/v1/workers/{name}/blocks", params(("name" = String, Path)),
    responses((status = 204, description = "They are gone"), ApiError))]
pub(super) async fn reset(State(shared): State<Arc<Shared>>, name: Name) -> Result<StatusCode, ApiError> {
    let name = text_of(name)?;
    shared.registry.restored().await;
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
