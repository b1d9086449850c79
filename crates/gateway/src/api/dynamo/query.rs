//! `/query` and `/query_by_hash`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use kvatlas_fleet::{BlockKey, Hit, Prompt, Score};
use kvatlas_wire::token_json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{DEFAULT_GROUP, Ranks, Refusal, parse};
use crate::api::Shared;
use crate::body::{self, MAX_JSON_BYTES, parse_object};
use crate::error::{ApiError, Code};

/// Dynamo's own limit. A parsed hash takes up to four times the bytes of its JSON.
const MAX_HASHES_BYTES: usize = 8 << 20;

#[derive(Deserialize, ToSchema)]
struct TokenQuery {
    token_ids: Vec<u32>,
    model_name: String,
    routing_group: Option<String>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct HashQuery {
    block_hashes: Vec<i64>,
    model_name: String,
    routing_group: Option<String>,
    /// It must be null.
    cache_salt: Option<String>,
}

/// All lengths are in tokens.
#[derive(Default, Serialize)]
pub(in crate::api) struct Overlap {
    scores: BTreeMap<u64, BTreeMap<u32, usize>>,
    frequencies: [usize; 0],
    instances: BTreeMap<u64, Tiers>,
}

/// Each tier includes those before it.
#[derive(Default, Serialize)]
struct Tiers {
    longest_matched: usize,
    gpu: usize,
    dp: BTreeMap<u32, usize>,
    cpu: usize,
    disk: usize,
}

/// The instances of one model and routing group.
struct Scope {
    ranks: Arc<Ranks>,
    key: (String, String),
    block_size: u32,
}

impl Scope {
    fn find(shared: &Shared, model: String, group: Option<String>) -> Result<Self, ApiError> {
        let ranks = shared.dynamo.ranks(&shared.registry);
        let key = (model, group.unwrap_or(DEFAULT_GROUP.into()));
        match ranks.block_sizes.get(&key) {
            Some(&block_size) => Ok(Self { ranks, key, block_size }),
            None if !shared.registry.readiness.is_restored() => Err(ApiError::warming_up()),
            None => Err(Code::UnknownModel
                .with(format!("no instance has the model {:?} and the group {:?}", key.0, key.1))),
        }
    }

    /// Likely hits count, since these callers route by them and have no other field. They come last, and are longer.
    fn overlap<'a>(&self, rows: impl IntoIterator<Item = &'a Score<'a>>) -> Overlap {
        let mut overlap = Overlap::default();
        for &Score { stream, rank, hit: Hit { gpu, cpu, storage }, .. } in rows {
            let registered =
                self.ranks.all.get(stream.worker()).filter(|(_, it)| it.routing_group == self.key.1);
            let Some((_, registered)) = registered else { continue };
            // A batch without a rank leaves its stream at 0.
            let rank = if rank == 0 { registered.dp_rank } else { rank };
            if gpu > 0 {
                overlap.scores.entry(registered.instance_id).or_default().insert(rank, gpu);
            }
            let tiers = overlap.instances.entry(registered.instance_id).or_default();
            tiers.dp.insert(rank, gpu);
            (tiers.gpu, tiers.cpu) = (tiers.gpu.max(gpu), tiers.cpu.max(gpu + cpu));
            tiers.disk = tiers.disk.max(gpu + cpu + storage);
            tiers.longest_matched = tiers.disk;
        }
        overlap
    }
}

impl Overlap {
    fn counted(self, shared: &Shared, began: Instant, prompt_tokens: usize) -> Json<Self> {
        let best = self.instances.values().map(|tiers| tiers.longest_matched).max();
        shared.metrics.count_score(began.elapsed(), prompt_tokens, best.unwrap_or(0));
        Json(self)
    }
}

/// How many of a prompt's tokens each instance holds.
#[utoipa::path(post, path = "/query", tag = "dynamo", request_body = TokenQuery,
    responses((status = 200, description = "`scores` and `instances`")))]
pub(in crate::api) async fn by_tokens(
    State(shared): State<Arc<Shared>>,
    body: Body,
) -> Result<Json<Overlap>, Refusal> {
    let body = body::read(&shared.memory, body, MAX_JSON_BYTES).await?;
    let began = Instant::now();
    let mut ids = Vec::new();
    let quick = token_json::extract(&body, "token_ids", &mut ids);
    let TokenQuery { token_ids: mut tokens, model_name, routing_group, lora_name, cache_salt } =
        match quick.and_then(|(rest, _)| parse_object(&rest).ok()) {
            Some(query) => TokenQuery { token_ids: ids, ..query },
            None => parse(&body)?,
        };
    let length = tokens.len();
    crate::body::check_tokens("token_ids", length)?;
    let scope = Scope::find(&shared, model_name, routing_group)?;
    // Dynamo counts a last whole block, which an engine would compute again.
    tokens.push(u32::MAX);
    let prompt = Prompt::new(&tokens, lora_name.as_deref(), cache_salt.as_deref(), &[]);
    let overlap = shared
        .registry
        .fleet
        .score(&scope.key.0, prompt, |scores| scope.overlap(scores.rows.iter().chain(&scores.likely)));
    Ok(overlap.map_err(|error| ApiError::of_model(error, &shared.registry))?.counted(&shared, began, length))
}

/// The same for a prompt's block hashes.
#[utoipa::path(post, path = "/query_by_hash", tag = "dynamo", request_body = HashQuery,
    responses((status = 200, description = "`scores` and `instances`")))]
pub(in crate::api) async fn by_hashes(
    State(shared): State<Arc<Shared>>,
    body: Body,
) -> Result<Json<Overlap>, Refusal> {
    let body = body::read(&shared.memory, body, MAX_HASHES_BYTES).await?;
    let began = Instant::now();
    let HashQuery { block_hashes, model_name, routing_group, cache_salt } = parse(&body)?;
    if cache_salt.is_some() {
        return Err(Code::InvalidRequest.with("`cache_salt` goes with tokens; use /query").into());
    }
    let scope = Scope::find(&shared, model_name, routing_group)?;
    let keys: Vec<_> = block_hashes.into_iter().map(|hash| BlockKey(hash.cast_unsigned())).collect();
    let size = scope.block_size as usize;
    let overlap = shared.registry.fleet.score_keys(&scope.key.0, size, &keys, |rows| scope.overlap(rows));
    Ok(overlap.map_err(|error| ApiError::of_model(error, &shared.registry))?.counted(
        &shared,
        began,
        keys.len() * size,
    ))
}
