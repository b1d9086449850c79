//! The fewest workers that meet the target, and the setting with which they do.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use kvatlas_dispatcher::Policy;
use kvatlas_sim::{Outcome, Rule, Setup};
use serde_json::{Value, json};

use super::Flags;
use super::comparison::Case;
use super::flags::{MAX_WORKERS, QUEUE_TIMEOUT};
use super::traffic::Traffic;
use crate::table::percent;

/// No more than so many times the given workers are tried.
const MOST_GROWTH: usize = 16;

/// The smallest fleet that meets the target, or else the largest that was tried.
pub(super) struct Sizing {
    pub(super) case: Case,
    rule: Rule,
    outcome: Outcome,
    meets_target: bool,
}

impl Sizing {
    /// By bisection, so it takes more workers to be no worse.
    pub(super) fn search(traffic: &Traffic, flags: &Flags, start: Case) -> Result<Self> {
        let attempt = |workers: usize| {
            let workers = NonZeroUsize::new(workers).context("there must be a worker")?;
            Self::attempt(traffic, flags, Case { setup: Setup { workers, ..start.setup }, ..start })
        };
        let most = MAX_WORKERS.min(start.setup.workers.get() * MOST_GROWTH);
        let (mut too_few, mut enough) = (0, attempt(start.setup.workers.get())?);
        while !enough.meets_target {
            too_few = enough.workers();
            if too_few >= most {
                return Ok(enough);
            }
            enough = attempt(most.min(2 * too_few))?;
        }
        while too_few + 1 < enough.workers() {
            match attempt(too_few.midpoint(enough.workers()))? {
                fewer if fewer.meets_target => enough = fewer,
                fewer => too_few = fewer.workers(),
            }
        }
        Ok(enough)
    }

    fn attempt(traffic: &Traffic, flags: &Flags, case: Case) -> Result<Self> {
        let with_queue = case.setup.queue_timeout.map(|_| Rule::Ours(Policy::Default));
        let rules: Vec<_> = with_queue.into_iter().chain([Rule::NoQueue]).collect();
        let judge = |(rule, outcome): (Rule, Outcome)| {
            let meets_target = outcome.in_time >= flags.target_share && !outcome.overloaded;
            Self { case, rule, outcome, meets_target }
        };
        let judged = traffic.compare(flags, case, &rules)?.outcomes.into_iter().map(judge);
        // The first of equals is the default.
        judged.min_by_key(|it| !it.meets_target).context("no policy was run")
    }

    fn workers(&self) -> usize {
        self.case.setup.workers.get()
    }

    /// The flags of `serve`.
    fn setting(&self) -> Option<String> {
        match self.case.setup.queue_timeout.filter(|_| self.rule != Rule::NoQueue) {
            None => Some("--queue off".into()),
            Some(QUEUE_TIMEOUT) => None,
            Some(timeout) => Some(format!("--queue-timeout {}ms", timeout.as_millis())),
        }
    }

    pub(super) fn sentence(&self) -> String {
        let whose = self.case.users.map(|users| format!(" for {users} users")).unwrap_or_default();
        let (fleet, share) = (self.case.fleet(), percent(self.outcome.in_time));
        let setting = self.setting().unwrap_or("its default settings".into());
        match self.meets_target {
            true => format!(
                "The smallest fleet that meets the target{whose} is {fleet}. Run kvatlas serve with {setting}, and {share} of \
                 the turns begin in time."
            ),
            false if self.outcome.overloaded => {
                format!(
                    "No fleet of up to {fleet} meets the target{whose}: even that one is overloaded. Give more --workers."
                )
            }
            false => format!(
                "No fleet of up to {fleet} meets the target{whose}: even then only {share} of the turns begin in time. It \
                 takes faster workers, larger caches or a longer --ttft-target."
            ),
        }
    }

    pub(super) fn to_json(&self) -> Value {
        json!({
            "users": self.case.users, "cache_tokens": self.case.setup.cache_tokens,
            "workers": self.meets_target.then(|| self.workers()), "policy": self.rule.name(), "in_time": self.outcome.in_time,
        })
    }
}
