//! All that a simulation has found, and its forms for a terminal and for programs.

use std::io::{self, Write};

use kvatlas_sim::Setup;
use serde_json::{Value, json};

use super::comparison::{Case, Comparison, Dimension};
use super::recorded::Recorded;
use super::sizing::Sizing;
use super::tables::{Row, Table};
use crate::reading::printable;
use crate::table::{self, grouped, percent};

pub(super) const MARKS: &str = "TTFT is the time to the first token, with any wait in a queue. Goodput is the turns a \
    second that begin in time. Overloaded means that requests were refused, or on average waited longer than the target. \
    A baseline is there for comparison, and kvatlas serve cannot run it.";

pub(super) struct Results<'a> {
    /// In words.
    pub(super) traffic: String,
    pub(super) target_share: f64,
    /// The first is the headline.
    pub(super) sizings: Vec<Sizing>,
    pub(super) recorded: Option<&'a Recorded>,
    /// There is at least one.
    pub(super) comparisons: Vec<Comparison>,
    /// How many of them were asked for. The others are what more cache or more workers would give a capture.
    pub(super) asked_for: usize,
}

impl Results<'_> {
    fn setup(&self) -> &Setup {
        &self.comparisons[0].case.setup
    }

    pub(super) fn target(&self) -> String {
        let (share, time) = (percent(self.target_share), self.setup().ttft_target);
        format!(
            "A turn is in time if its first token comes within {time:?}. The target is that {share} of the turns are."
        )
    }

    /// The traffic, and what a capture does not tell.
    pub(super) fn premises(&self) -> Vec<&str> {
        let caveats = self.recorded.iter().flat_map(|it| &it.caveats);
        [&self.traffic].into_iter().chain(caveats).map(String::as_str).collect()
    }

    pub(super) fn model(&self) -> String {
        let it = self.setup();
        format!(
            "The simulated figures come from a model, not from engines. Each worker has an LRU cache in blocks of {} tokens, \
             and an offload tier of {} tokens. It batches its requests, and prefills up to {} tokens in a step at {} tokens a \
             second. An output token takes {:?}, {} more for each other request, and {:?} for each token of the batch's \
             contexts. Events reach the index after {:?}. Replicas of kvatlas: {}{}.",
            it.block_size,
            grouped(it.offload_tokens),
            grouped(it.step_tokens),
            grouped(it.prefill_tokens_per_second as usize),
            it.output_token_time,
            percent(it.batch_slowdown),
            it.context_token_time,
            it.event_delay,
            it.replicas,
            if it.shares_leases { ", sharing their leases" } else { "" }
        )
    }

    /// Of a capture: its own fleet beside what was measured, and then the other fleets.
    pub(super) fn recorded_tables(&self) -> Vec<Table> {
        let Some(recorded) = self.recorded else { return Vec::new() };
        let fleet = Case { setup: recorded.setup, users: None }.fleet();
        let caption = format!("The recorded fleet: {fleet}, with the policy {}", recorded.rule.name());
        let own = Table::beside_measured(caption, &recorded.measured, recorded.rule, &recorded.simulated);
        let rule = self.comparisons.get(self.asked_for).and_then(|it| it.outcomes.first()).map(|it| it.0);
        [own].into_iter().chain(rule.map(|rule| Table::of_fleets(&self.comparisons, rule))).collect()
    }

    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.sizings.iter().try_for_each(|it| writeln!(out, "{}", it.sentence()))?;
        writeln!(out, "{}\n", self.target())?;
        self.premises().iter().try_for_each(|it| writeln!(out, "{}", printable(it)))?;
        let of_policies = self.comparisons[..self.asked_for].iter().map(Table::of_policies);
        for Table { caption, head, rows } in self.recorded_tables().into_iter().chain(of_policies) {
            writeln!(out, "\n{caption}")?;
            let cells = |row: &Row| {
                let figures =
                    row.cells.iter().map(|it| format!("{}{}", if it.is_best { "*" } else { "" }, it.text));
                Vec::from_iter([row.name.clone()].into_iter().chain(figures).chain([row.notes()]))
            };
            table::write(out, &head, rows.iter().map(cells))?;
        }
        writeln!(out, "\nA star marks the best value. {MARKS}\n{}", self.model())
    }

    pub(super) fn to_json(&self) -> Value {
        let first = &self.comparisons[0];
        let along = |dimension: Dimension| {
            Value::from_iter(dimension.along(&self.comparisons).iter().map(|it| it.to_json()))
        };
        let mut result = first.to_json();
        result["requests"] = first.requests.into();
        result["cache_sizes"] = along(Dimension::CacheTokens);
        result["worker_counts"] = along(Dimension::Workers);
        result["user_counts"] = first.case.users.map_or(json!([]), |_| along(Dimension::Users));
        result["smallest_fleets"] = self.sizings.iter().map(Sizing::to_json).collect();
        if let Some(Recorded { model, setup, rule, measured, simulated, caveats, .. }) = self.recorded {
            result["recorded"] = json!({
                "model": model, "workers": setup.workers, "cache_tokens": setup.cache_tokens,
                "offload_tokens": setup.offload_tokens, "block_size": setup.block_size, "step_tokens": setup.step_tokens,
                "prefill_rate": setup.prefill_tokens_per_second, "output_token_seconds": setup.output_token_time.as_secs_f64(),
                "batch_slowdown": setup.batch_slowdown, "policy": rule.name(), "caveats": caveats,
                "measured": measured, "simulated": simulated,
            });
        }
        result
    }
}
