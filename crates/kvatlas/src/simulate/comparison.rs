//! The policies' results for one fleet and one traffic.

use kvatlas_sim::{Outcome, Rule, Setup};
use serde_json::{Value, json};

use crate::table::{grouped, percent};

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) setup: Setup,
    pub(super) users: Option<u32>,
}

/// What cases differ in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dimension {
    Users,
    CacheTokens,
    Workers,
}

impl Dimension {
    pub(super) const ALL: [Self; 3] = [Self::Users, Self::CacheTokens, Self::Workers];

    pub(super) fn of(self, Case { setup, users }: &Case) -> usize {
        match self {
            Self::Users => users.unwrap_or(0) as usize,
            Self::CacheTokens => setup.cache_tokens,
            Self::Workers => setup.workers.get(),
        }
    }

    /// Those that differ from the first in nothing else, with the first.
    pub(super) fn along(self, all: &[Comparison]) -> Vec<&Comparison> {
        let is_same =
            |other: Self, it: &Comparison| other == self || other.of(&it.case) == other.of(&all[0].case);
        all.iter().filter(|it| Self::ALL.iter().all(|&other| is_same(other, it))).collect()
    }
}

impl Case {
    pub(super) fn fleet(&self) -> String {
        let Setup { workers, cache_tokens, .. } = self.setup;
        let noun = if workers.get() == 1 { "worker" } else { "workers" };
        format!("{workers} {noun} of {} tokens", grouped(cache_tokens))
    }
}

pub(super) struct Comparison {
    pub(super) case: Case,
    /// `None` with users, who send each policy another number.
    pub(super) requests: Option<u64>,
    pub(super) pooled_hit_rate: Option<f64>,
    pub(super) outcomes: Vec<(Rule, Outcome)>,
}

impl Comparison {
    pub(super) fn caption(&self) -> String {
        let fleet = self.case.fleet();
        match (self.case.users, self.pooled_hit_rate) {
            (Some(users), _) => format!("{users} users on {fleet}"),
            (None, Some(rate)) => format!("{fleet}, where one pooled cache would hit {}", percent(rate)),
            (None, None) => fleet,
        }
    }

    pub(super) fn outcome_of(&self, rule: Rule) -> Option<&Outcome> {
        self.outcomes.iter().find(|it| it.0 == rule).map(|it| &it.1)
    }

    /// The best first: by the goodput where users wait for their answers, and otherwise by the mean wait.
    pub(super) fn ranked(&self) -> Vec<&(Rule, Outcome)> {
        let demerit = |it: &Outcome| if self.case.users.is_some() { -it.goodput } else { it.ttft_mean };
        let mut ranked = Vec::from_iter(&self.outcomes);
        ranked.sort_by(|a, b| demerit(&a.1).total_cmp(&demerit(&b.1)));
        ranked
    }

    pub(super) fn to_json(&self) -> Value {
        let policies = self.outcomes.iter().map(|(rule, outcome)| (rule.name(), json!(outcome)));
        json!({
            "workers": self.case.setup.workers, "cache_tokens": self.case.setup.cache_tokens, "users": self.case.users,
            "pooled_hit_rate": self.pooled_hit_rate, "policies": policies.collect::<Value>(),
        })
    }
}
