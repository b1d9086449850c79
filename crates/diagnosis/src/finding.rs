//! One thing that is wrong, and the findings that share a code and a fix.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// So many different causes are shown of one problem.
const MAX_EXAMPLES: usize = 3;

/// The worst comes first.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Deserialize,
    Serialize,
    ToSchema,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// Workers get no requests, or requests find no worker.
    Outage,
    /// Requests are served, but with fewer hits than they could have.
    #[default]
    Degraded,
    /// Little is lost so far.
    Advice,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, ToSchema)]
pub struct Finding {
    pub code: String,
    #[serde(default)]
    pub severity: Severity,
    pub worker: Option<String>,
    /// In RFC 3339, for an outage whose beginning is known.
    pub since: Option<String>,
    pub cause: String,
    pub fix: String,
}

impl Severity {
    pub fn finding(self, code: &str, cause: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding {
            code: code.into(),
            severity: self,
            worker: None,
            since: None,
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

impl Finding {
    pub fn on(self, worker: &str) -> Self {
        Self { worker: Some(worker.into()), ..self }
    }

    pub(crate) fn since(self, began: Option<Instant>) -> Self {
        let time = began.and_then(|began| SystemTime::now().checked_sub(began.elapsed()));
        Self { since: time.map(|it| humantime::format_rfc3339_seconds(it).to_string()), ..self }
    }
}

/// The findings that have the same code, severity and fix.
#[derive(Serialize, ToSchema)]
pub struct Problem {
    pub code: String,
    pub severity: Severity,
    pub fix: String,
    /// All that have it, by name.
    pub workers: BTreeSet<String>,
    /// The first few findings whose causes differ.
    pub examples: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Diagnosis {
    /// The worst first, with one for each worker that has it.
    pub findings: Vec<Finding>,
    /// The same with repeats grouped.
    pub problems: Vec<Problem>,
}

impl FromIterator<Finding> for Diagnosis {
    fn from_iter<T: IntoIterator<Item = Finding>>(findings: T) -> Self {
        // The ranks of a worker tend to have the same.
        let mut seen = HashSet::new();
        let mut findings: Vec<_> = findings.into_iter().filter(|it| seen.insert(it.clone())).collect();
        findings.sort_by_key(|it| it.severity);
        let mut problems = Vec::<Problem>::new();
        let mut places = HashMap::new();
        for finding @ Finding { code, severity, worker, cause, fix, .. } in &findings {
            let place = *places.entry((code, severity, fix)).or_insert_with(|| {
                let (code, fix) = (code.clone(), fix.clone());
                problems.push(Problem {
                    code,
                    severity: *severity,
                    fix,
                    workers: BTreeSet::new(),
                    examples: Vec::new(),
                });
                problems.len() - 1
            });
            let Problem { workers, examples, .. } = &mut problems[place];
            workers.extend(worker.clone());
            if examples.len() < MAX_EXAMPLES && examples.iter().all(|it| it.cause != *cause) {
                examples.push(finding.clone());
            }
        }
        Self { findings, problems }
    }
}
