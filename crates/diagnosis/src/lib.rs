//! What is known of the workers, and the causes and fixes that follow from it, for `doctor` and the status page. No I/O.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod finding;
mod groups;
mod outages;
mod reuse;
mod row;
mod symptoms;
mod thrashing;

use std::collections::BTreeMap;
use std::time::Instant;

use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_dispatcher::worker::Worker;
use kvatlas_route::QueueReport;
use serde::Serialize;
use utoipa::ToSchema;

pub use self::finding::{Diagnosis, Finding, Problem, Severity};
pub use self::groups::Group;
pub use self::reuse::of_requests;
pub use self::row::WorkerRow;
pub use self::symptoms::{SAME_TOKENS, Span};
pub use self::thrashing::thrashing;

#[derive(Serialize, ToSchema)]
pub struct WorkerList {
    /// A row for each stream, and one for a worker whose ranks are not known yet.
    workers: Vec<WorkerRow>,
    /// Only in the list of all workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Group>>,
    /// Also only there: each of `kubernetes`, `store`, `registrations`, `config`, `keys`, `tokenizer`, `prompt_format` and the certificates that is in use, with its fault or null.
    #[serde(skip_serializing_if = "Option::is_none")]
    dependencies: Option<BTreeMap<&'static str, Option<String>>>,
}

impl Diagnosis {
    pub fn of(registry: &Registry, now: Instant) -> Self {
        let recent = registry.history.lock().reuse.recent.sum(now);
        WorkerList::of(registry).diagnose(recent, &registry.router.queue_reports(now))
    }
}

impl WorkerList {
    pub fn of(registry: &Registry) -> Self {
        let all = registry.workers();
        Self {
            workers: all.iter().flat_map(|worker| WorkerRow::all_of(worker, &registry.fleet)).collect(),
            groups: Some(groups::of(&all)),
            dependencies: Some(registry.dependencies.all()),
        }
    }

    pub fn of_one(worker: &Worker, registry: &Registry) -> Self {
        Self { workers: WorkerRow::all_of(worker, &registry.fleet), groups: None, dependencies: None }
    }

    /// `recent` is of the latest requests to all workers.
    pub fn diagnose(&self, recent: Reuse, queues: &[QueueReport]) -> Diagnosis {
        let faults =
            self.dependencies.iter().flatten().filter_map(|(name, fault)| Some((name, fault.as_ref()?)));
        let mut findings: Vec<_> = faults
            .map(|(name, cause)| Severity::Degraded.finding(&format!("{name}_fault"), cause, fix_for(name)))
            .collect();
        if self.workers.is_empty() {
            let fix = "give --worker, --events-listen or a --kube-selector that matches pods, or PUT /v1/workers/NAME";
            findings.push(Severity::Outage.finding("no_workers", "no worker is registered", fix));
        }
        let groups = self.groups.as_deref().unwrap_or_default();
        findings.extend(groups.iter().filter_map(|group| group.finding(groups)));
        findings.extend(queues.iter().filter_map(thrashing));
        findings.extend(self.workers.iter().flat_map(|row| row.findings(Span::Present)));
        findings.extend(outages::of_models(&self.workers));
        // In a large fleet no single worker may have had enough requests to show it.
        findings.extend(of_requests(recent).filter(|ours| findings.iter().all(|it| it.code != ours.code)));
        findings.into_iter().collect()
    }
}

fn fix_for(dependency: &str) -> &'static str {
    match dependency {
        "kubernetes" => "check the selection, the network policy, and that the role may list and watch",
        "store" => "check --store; until then replicas know each other's requests from the engines' metrics",
        "registrations" => {
            "give all replicas the same --token and release; until then register each worker at every replica"
        }
        "tokenizer" => {
            "give --tokenizer MODEL=SOURCE, HF_TOKEN for a gated model, or the workers' `url` and any --engine-key; text \
             that no engine tokenizes is routed by affinity, and has no score"
        }
        "prompt_format" => {
            "the engine now tokenizes such requests, at a cost; to end that, give --tokenizer MODEL=FOLDER with its own \
             tokenizer and chat template"
        }
        "config" => "correct the file; until then its last workers stay",
        _ => "correct the files; until then the last ones that could be read stay in use",
    }
}
