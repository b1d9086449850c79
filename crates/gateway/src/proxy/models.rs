//! `GET /v1/models`: the lists of one healthy worker of each model, as one.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hyper::{HeaderMap, Method};
use kvatlas_route::Health;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Proxy, headers, upstream};
use crate::error::{ApiError, Code};

pub(super) const PATH: &str = "/v1/models";
const PATIENCE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;
const TRIES_FOR_A_MODEL: usize = 3;

/// The workers are asked with the client's credentials, so their API key guards the list.
pub(super) async fn list(proxy: &Proxy, given: HeaderMap) -> Result<Response, ApiError> {
    let mut urls = BTreeMap::<_, Vec<_>>::new();
    for view in proxy.registry.workers().iter().map(|worker| worker.view()) {
        let (Some(url), Some(slot)) = (&view.spec.url, view.slots.values().next()) else { continue };
        let health = proxy.registry.router.standing(&slot.stream, Instant::now()).map(|(health, _)| health);
        if let Some(health) = health.filter(|&health| health != Health::Unhealthy) {
            urls.entry(slot.stream.model().to_owned()).or_default().push((health, url.to_string()));
        }
    }
    let headers = headers::for_worker(given);
    let asking: Vec<_> = urls.into_values().map(|urls| ask_any(urls, &headers)).collect();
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
    Ok(refusal
        .filter(|_| cards.is_empty())
        .unwrap_or_else(|| Json(json!({"object": "list", "data": cards})).into_response()))
}

async fn ask_any(mut urls: Vec<(Health, String)>, headers: &HeaderMap) -> Result<Vec<Value>, Response> {
    urls.sort();
    for (_, url) in urls.iter().take(TRIES_FOR_A_MODEL) {
        let ask = async {
            let (head, reply) =
                upstream::call(Method::GET, format!("{url}{PATH}"), headers.clone(), Default::default())
                    .await
                    .ok()?;
            Some((head, reply.whole().await.ok()?))
        };
        let Ok(Some((head, body))) = timeout(PATIENCE, ask).await else { continue };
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
