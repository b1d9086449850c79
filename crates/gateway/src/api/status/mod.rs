//! The status page, and what it shows.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use kvatlas_diagnosis::{Diagnosis, Finding, Problem, WorkerList};
use kvatlas_dispatcher::history::Sample;
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_route::QueueReport;
use serde::Serialize;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::Shared;
use crate::error::{ApiError, Code};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html")
        .replace("<style></style>", &format!("<style>{STYLE}</style>"))
        .replace("<script type=\"module\"></script>", &format!("<script type=\"module\">{SCRIPT}</script>"))
});

/// Should a name ever be taken for markup, the browser still runs and loads nothing.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'sha256-{style}'; \
         script-src 'sha256-{script}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

/// The status page. It holds no data, and asks for the token itself.
#[utoipa::path(get, path = "/", security(()), responses((status = 200, description = "The page", content_type = "text/html")))]
pub(super) async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, &**POLICY), (header::CACHE_CONTROL, "no-cache")], Html(&**PAGE))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Status {
    version: &'static str,
    /// Null while `/readyz` answers 200.
    not_ready: Option<&'static str>,
    index_bytes: usize,
    index_limit_bytes: usize,
    /// The other replicas that are heard through the store.
    other_replicas: u64,
    #[serde(flatten)]
    list: WorkerList,
    /// Doctor's, apart from those for which it asks the engines. The worst comes first.
    findings: Vec<Finding>,
    /// The same with repeats grouped.
    problems: Vec<Problem>,
    /// Of the last hundred requests or so whose answers told their usage, within five minutes.
    recent: Reuse,
    history: Vec<Sample>,
    /// For each model: how full its workers are, and who waits for what.
    #[schema(value_type = Vec<Object>)]
    queues: Vec<QueueReport>,
}

/// All that the status page shows.
#[utoipa::path(get, path = "/v1/status", responses((status = 200, description = "The status", body = Status), ApiError))]
pub(super) async fn status(State(shared): State<Arc<Shared>>) -> Result<Json<Status>, ApiError> {
    let gather = move || {
        let registry = &shared.registry;
        let totals = registry.router.totals();
        let list = WorkerList::of(registry);
        let now = Instant::now();
        let recent = registry.history.lock().reuse.recent.sum(now);
        let queues = registry.router.queue_reports(now);
        let Diagnosis { findings, problems } = list.diagnose(recent, &queues);
        Json(Status {
            version: env!("CARGO_PKG_VERSION"),
            not_ready: registry.readiness.obstacle(),
            index_bytes: registry.fleet.memory_bytes(),
            index_limit_bytes: registry.fleet.limits().memory_bytes,
            other_replicas: totals.other_replicas,
            findings,
            problems,
            recent,
            list,
            history: registry.history.lock().samples(totals),
            queues,
        })
    };
    // A large fleet takes milliseconds, for which scoring should not wait.
    tokio::task::spawn_blocking(gather).await.map_err(|error| Code::Internal.with(error))
}
