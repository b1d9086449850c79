//! From what `GET /v1/workers` shows to causes and their fixes, for `doctor` and the status page. No I/O.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod groups;
mod reuse;
mod symptoms;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::groups::Group;
pub use self::symptoms::{Hashes, Row, SAME_TOKENS};

#[derive(Serialize)]
pub struct Finding {
    pub code: String,
    pub worker: Option<String>,
    pub cause: String,
    pub fix: &'static str,
}

impl Finding {
    pub fn new(code: &str, cause: impl Into<String>, fix: &'static str) -> Self {
        Self { code: code.to_owned(), worker: None, cause: cause.into(), fix }
    }
}

/// The answer of `GET /v1/workers`.
#[derive(Deserialize)]
pub struct Listing {
    pub workers: Vec<Row>,
    #[serde(default)]
    pub groups: Vec<Group>,
    #[serde(default)]
    dependencies: BTreeMap<String, Option<String>>,
}

impl Listing {
    pub fn findings(&self) -> Vec<Finding> {
        let faults = self.dependencies.iter().filter_map(|(name, fault)| Some((name, fault.as_ref()?)));
        let mut findings: Vec<_> = faults
            .map(|(name, cause)| Finding::new(&format!("{name}_fault"), cause, fix_for(name)))
            .collect();
        if self.workers.is_empty() {
            let fix = "give --worker, --events-listen or a --kube-selector that matches pods, or PUT /v1/workers/NAME";
            findings.push(Finding::new("no_workers", "no worker is registered", fix));
        }
        findings.extend(self.groups.iter().filter_map(|group| group.finding(&self.groups)));
        findings.extend(self.workers.iter().flat_map(Row::findings));
        findings
    }
}

fn fix_for(dependency: &str) -> &'static str {
    match dependency {
        "kubernetes" => "check the selection, the network policy, and that the role may list and watch",
        "store" => "check --store; until then replicas know each other's requests from the engines' metrics",
        "tokenizer" => {
            "give --tokenizer MODEL=SOURCE, or HF_TOKEN for a gated model; until then text is routed by load"
        }
        "config" => "correct the file; until then its last workers stay",
        _ => "correct the files; until then the last ones that could be read stay in use",
    }
}
