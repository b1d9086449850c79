//! The policies' results for one fleet and one traffic.

use kvatlas_sim::{Outcome, Rule, Setup};
use serde_json::{Value, json};

use crate::table::percent;

pub(super) struct Comparison {
    pub(super) setup: Setup,
    pub(super) traffic: Traffic,
    pub(super) outcomes: Vec<(Rule, Outcome)>,
}

#[derive(Clone, Copy)]
pub(super) enum Traffic {
    /// Every policy gets the same requests, so one pooled cache can be given them too.
    OpenLoop {
        pooled_hit_rate: f64,
    },
    Users(u32),
}

impl Comparison {
    pub(super) fn pooled_hit_rate(&self) -> Option<f64> {
        if let Traffic::OpenLoop { pooled_hit_rate } = self.traffic { Some(pooled_hit_rate) } else { None }
    }

    pub(super) fn users(&self) -> Option<u32> {
        if let Traffic::Users(users) = self.traffic { Some(users) } else { None }
    }

    pub(super) fn head(&self) -> [&'static str; 9] {
        match self.traffic {
            Traffic::OpenLoop { .. } => [
                "policy",
                "hit rate",
                "of pooled",
                "TTFT mean",
                "TTFT p50",
                "TTFT p99",
                "latency mean",
                "busiest worker",
                "refused",
            ],
            Traffic::Users(_) => [
                "policy",
                "turns a second",
                "goodput",
                "hit rate",
                "TTFT mean",
                "TTFT p50",
                "TTFT p99",
                "longest TTFT",
                "refused",
            ],
        }
    }

    pub(super) fn caption(&self) -> String {
        let Setup { workers, cache_tokens, ttft_target, .. } = self.setup;
        match self.traffic {
            Traffic::OpenLoop { pooled_hit_rate } => {
                format!(
                    "{workers} workers of {cache_tokens} tokens. One pooled cache would hit {}.",
                    percent(pooled_hit_rate)
                )
            }
            Traffic::Users(users) => format!(
                "{users} users on {workers} workers of {cache_tokens} tokens. Goodput is the turns that begin within {ttft_target:?}."
            ),
        }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let seconds = |time: f64| format!("{time:.2} s");
        self.outcomes.iter().map(move |(rule, it)| {
            let waits = [it.ttft_mean, it.ttft_p50, it.ttft_p99].map(seconds);
            let (before, after) = match self.traffic {
                Traffic::OpenLoop { pooled_hit_rate: pooled } => {
                    let of_pooled = if pooled > 0.0 { percent(it.hit_rate / pooled) } else { String::new() };
                    (
                        vec![percent(it.hit_rate), of_pooled],
                        vec![seconds(it.latency_mean), percent(it.busiest_share)],
                    )
                }
                Traffic::Users(_) => {
                    let rates = [it.turns, it.goodput].map(|rate| format!("{rate:.2}"));
                    (rates.into_iter().chain([percent(it.hit_rate)]).collect(), vec![seconds(it.ttft_max)])
                }
            };
            [rule.name().into()]
                .into_iter()
                .chain(before)
                .chain(waits)
                .chain(after)
                .chain([it.refusals.to_string()])
                .collect()
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let policies = self.outcomes.iter().map(|(rule, outcome)| (rule.name(), json!(outcome)));
        json!({
            "workers": self.setup.workers, "cache_tokens": self.setup.cache_tokens, "users": self.users(),
            "pooled_hit_rate": self.pooled_hit_rate(), "policies": policies.collect::<Value>(),
        })
    }
}
