//! `/register`, `/unregister` and `/workers`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, Uri};
use kvatlas_dispatcher::worker::Origin;
use kvatlas_engines::WorkerSpec;
use kvatlas_engines::spec::DynamoRank;
use kvatlas_fleet::State as StreamState;
use kvatlas_stream::Endpoint;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::{DEFAULT_GROUP, Refusal, conflict, parse};
use crate::api::Shared;
use crate::api::workers::MAX_SPEC_BYTES;
use crate::body;
use crate::error::{ApiError, Code};

#[derive(Deserialize, ToSchema)]
struct Registration {
    instance_id: u64,
    endpoint: String,
    model_name: String,
    block_size: u32,
    routing_group: Option<String>,
    dp_rank: Option<u32>,
    replay_endpoint: Option<String>,
}

/// Subscribe to one rank of an instance.
#[utoipa::path(post, path = "/register", tag = "dynamo", request_body = Registration,
    responses((status = 201, description = "It is registered")))]
pub(in crate::api) async fn register(
    State(shared): State<Arc<Shared>>,
    body: Body,
) -> Result<(StatusCode, Json<Value>), Refusal> {
    let given: Registration = parse(&body::read(&shared.memory, body, MAX_SPEC_BYTES).await?)?;
    let Registration { instance_id, model_name: model, block_size, .. } = given;
    let address = |field, text: &str| {
        text.parse::<Endpoint>().map_err(|error| Code::InvalidRequest.with(format!("`{field}`: {error}")))
    };
    let group = given.routing_group.unwrap_or(DEFAULT_GROUP.into());
    let dp_rank = given.dp_rank.unwrap_or(0);
    let mut spec = WorkerSpec::default();
    spec.model = Some(model.clone());
    spec.events = Some(address("endpoint", &given.endpoint)?);
    spec.replay = given.replay_endpoint.map(|text| address("replay_endpoint", &text)).transpose()?;
    spec.dynamo = Some(DynamoRank { instance_id, dp_rank, routing_group: group.clone(), block_size });
    let registry = &shared.registry;
    let name = format!("dynamo-{instance_id}-{dp_rank}");
    let _turn = shared.dynamo.changing.lock();
    let ranks = shared.dynamo.ranks(registry);
    let mut siblings = ranks.all.values().filter(|(_, rank)| rank.instance_id == instance_id);
    if let Some((other, rank)) =
        siblings.find(|(other, rank)| (other, &rank.routing_group) != (&model, &group))
    {
        let group = &rank.routing_group;
        return Err(conflict(format!(
            "instance {instance_id} belongs to the model {other:?} and the group {group:?}"
        )));
    }
    if let Some(size) = ranks.block_sizes.get(&(model, group)).filter(|&&size| size != block_size) {
        return Err(conflict(format!("`block_size` is {block_size}, but this model and group have {size}")));
    }
    if registry.get(&name).is_some_and(|worker| worker.view().spec != spec) {
        return Err(conflict(format!(
            "rank {dp_rank} of instance {instance_id} has other sockets; unregister it first"
        )));
    }
    registry.register(&name, Origin::Api, spec).map_err(ApiError::from)?;
    Ok((StatusCode::CREATED, done()))
}

#[derive(Deserialize, ToSchema)]
struct Removal {
    instance_id: u64,
    model_name: String,
    routing_group: Option<String>,
    /// It counts only with `routing_group`.
    dp_rank: Option<u32>,
}

/// Forget an instance, or one of its ranks.
#[utoipa::path(post, path = "/unregister", tag = "dynamo", request_body = Removal,
    responses((status = 200, description = "It is gone")))]
pub(in crate::api) async fn unregister(
    State(shared): State<Arc<Shared>>,
    body: Body,
) -> Result<Json<Value>, Refusal> {
    let Removal { instance_id, model_name, routing_group, dp_rank } =
        parse(&body::read(&shared.memory, body, MAX_SPEC_BYTES).await?)?;
    shared.registry.readiness.restored().await;
    let _turn = shared.dynamo.changing.lock();
    let is_meant = |(model, rank): &(String, DynamoRank)| {
        let is_in_group =
            |group: &String| rank.routing_group == *group && dp_rank.is_none_or(|it| it == rank.dp_rank);
        rank.instance_id == instance_id && *model == model_name && routing_group.iter().all(is_in_group)
    };
    let ranks = shared.dynamo.ranks(&shared.registry);
    let meant = ranks.all.iter().filter(|(_, rank)| is_meant(rank));
    match meant.filter(|(name, _)| shared.registry.remove(name)).count() {
        0 => Err(Code::UnknownWorker
            .with(format!(
                "instance {instance_id} has no such rank for the model {model_name:?} and that group"
            ))
            .into()),
        _ => Ok(done()),
    }
}

fn done() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    model_name: Option<String>,
    routing_group: Option<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Failed,
    Pending,
    Active,
}

#[derive(Serialize)]
pub(in crate::api) struct Instance {
    instance_id: u64,
    source: &'static str,
    status: Status,
    model_name: String,
    routing_group: String,
    block_size: u32,
    endpoints: BTreeMap<u32, String>,
    listeners: BTreeMap<u32, Listener>,
}

#[derive(Serialize)]
struct Listener {
    endpoint: String,
    status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<String>,
}

/// List the instances.
#[utoipa::path(get, path = "/workers", tag = "dynamo", params(Filter),
    responses((status = 200, description = "An object for each")))]
pub(in crate::api) async fn list(
    State(shared): State<Arc<Shared>>,
    uri: Uri,
) -> Result<Json<Vec<Instance>>, Refusal> {
    let Query(filter) =
        Query::<Filter>::try_from_uri(&uri).map_err(|error| Code::InvalidRequest.with(error))?;
    let mut instances = BTreeMap::new();
    for view in shared.registry.workers().iter().map(|worker| worker.view()) {
        let WorkerSpec { model: Some(model_name), events: Some(events), dynamo: Some(rank), .. } = view.spec
        else {
            continue;
        };
        let DynamoRank { instance_id, dp_rank, routing_group, block_size } = rank;
        let pairs = [(&filter.model_name, &model_name), (&filter.routing_group, &routing_group)];
        let is_wanted = pairs.iter().all(|(wanted, own)| wanted.iter().all(|wanted| wanted == *own));
        let Some(report) = view.slots.values().next().filter(|_| is_wanted).map(|slot| slot.stream.report())
        else {
            continue;
        };
        let status = match report.state {
            StreamState::Down => Status::Failed,
            StreamState::Connecting | StreamState::Recovering => Status::Pending,
            _ => Status::Active,
        };
        let instance = instances.entry(instance_id).or_insert(Instance {
            instance_id,
            source: "zmq",
            status,
            model_name,
            routing_group,
            block_size,
            endpoints: BTreeMap::new(),
            listeners: BTreeMap::new(),
        });
        instance.status = instance.status.min(status);
        instance.endpoints.insert(dp_rank, events.to_string());
        let last_error = report.error.filter(|_| status != Status::Active);
        instance.listeners.insert(dp_rank, Listener { endpoint: events.to_string(), status, last_error });
    }
    Ok(Json(instances.into_values().collect()))
}
