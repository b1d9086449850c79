//! `GET /v1/models`: the lists of the healthy workers, as one.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hyper::HeaderMap;
use kvatlas_route::Health;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::Proxy;
use crate::error::{ApiError, Code};

const AT_ONCE: usize = 16;
const TRIES_FOR_A_MODEL: usize = 3;

/// `rest` is what follows in the path, which may name one model. The workers are asked with the client's
/// credentials, so their API key guards the list.
pub(super) async fn answer(proxy: &Proxy, headers: &HeaderMap, rest: &str) -> Result<Response, ApiError> {
    let mut urls = BTreeMap::<_, Vec<_>>::new();
    for view in proxy.registry.workers().iter().map(|worker| worker.view()) {
        let (Some(url), Some(slot)) = (&view.spec.url, view.slots.values().next()) else { continue };
        let health = proxy.registry.router.standing(&slot.stream, Instant::now()).map(|it| it.health);
        if let Some(health) = health.filter(|&health| health != Health::Unhealthy) {
            // Workers of one model may have different adapters.
            urls.entry((slot.stream.model().to_owned(), view.listed_names()))
                .or_default()
                .push((health, url.to_string()));
        }
    }
    let fleet = &proxy.registry.fleet;
    if urls.is_empty() && !fleet.models().is_empty() {
        return Err(Code::NoHealthyWorker.with("no worker is healthy"));
    }
    let asking: Vec<_> = urls.into_values().map(|urls| ask_any(proxy, urls, headers)).collect();
    let answers: Vec<_> = futures_util::stream::iter(asking).buffered(AT_ONCE).collect().await;
    let mut cards = Vec::new();
    let mut seen = HashSet::new();
    let mut refusal = None;
    for answer in answers {
        match answer {
            Ok(list) => cards.extend(list.into_iter().filter(|card| seen.insert(card["id"].to_string()))),
            Err(response) => refusal = refusal.or(Some(response)),
        }
    }
    if let Some(refusal) = refusal.filter(|_| cards.is_empty()) {
        return Ok(refusal);
    }
    let Some(name) = rest.strip_prefix('/').filter(|it| !it.is_empty()) else {
        return Ok(Json(json!({"object": "list", "data": cards})).into_response());
    };
    let name = percent_decode_str(name).decode_utf8_lossy();
    let card = cards.into_iter().find(|card| card["id"] == *name);
    if card.is_none() && (fleet.has_lost(&name) || fleet.models().iter().any(|it| *it == name)) {
        return Err(Code::NoHealthyWorker.with(format!("no healthy worker lists the model {name:?}")));
    }
    card.map(|card| Json(card).into_response())
        .ok_or_else(|| Code::UnknownModel.with(format!("no worker lists the model {name:?}")))
}

async fn ask_any(
    proxy: &Proxy,
    mut urls: Vec<(Health, String)>,
    headers: &HeaderMap,
) -> Result<Vec<Value>, Response> {
    urls.sort();
    for (_, url) in urls.iter().take(TRIES_FOR_A_MODEL) {
        let Ok((head, body)) = proxy.list_models(url, headers).await else { continue };
        if head.status.is_client_error() {
            return Err(Response::from_parts(head, body.into()));
        }
        if let Some(Value::Array(cards)) =
            serde_json::from_slice(&body).ok().and_then(|mut it: Value| it.get_mut("data").map(Value::take))
        {
            return Ok(cards);
        }
    }
    Err(Code::WorkerFailed.with("no worker lists its models").into_response())
}
