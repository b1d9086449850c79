//! `kvatlas simulate`.

mod chart;
mod flags;
mod report;
mod traffic;

use std::io::{Write, stdout};
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, ensure};
use kvatlas_sim::{Arrival, Outcome, Pooled, Rule, Setup, Simulation};
use serde_json::{Value, json};

pub(crate) use self::flags::Flags;
use crate::reading::printable;
use crate::table;

const MAX_CACHE_SIZES: usize = 16;
const QUEUED_ARRIVALS: usize = 64;

/// The results for one cache size.
struct Comparison {
    setup: Setup,
    pooled_hit_rate: f64,
    outcomes: Vec<(Rule, Outcome)>,
}

/// One rule's simulation, on a thread of its own so that the input is read only once.
struct Lane {
    rule: Rule,
    arrivals: SyncSender<Arc<Arrival>>,
    outcome: JoinHandle<Outcome>,
}

struct Race {
    setup: Setup,
    pooled: Pooled,
    lanes: Vec<Lane>,
}

impl Race {
    fn start(setup: Setup, rules: &[Rule]) -> Result<Self> {
        let lane = |&rule: &Rule| {
            let (arrivals, queue) = sync_channel(QUEUED_ARRIVALS);
            let outcome = thread::Builder::new().spawn(move || {
                let mut simulation = Simulation::new(setup, rule);
                queue.into_iter().for_each(|arrival| simulation.arrive(arrival));
                simulation.finish()
            })?;
            Ok(Lane { rule, arrivals, outcome })
        };
        Ok(Self { setup, pooled: Pooled::new(&setup), lanes: rules.iter().map(lane).collect::<Result<_>>()? })
    }

    fn arrive(&mut self, arrival: &Arc<Arrival>) {
        self.pooled.arrive(arrival);
        // A lane that has failed says so when it is joined.
        self.lanes.iter().for_each(|lane| lane.arrivals.send(arrival.clone()).unwrap_or_default());
    }

    fn finish(self) -> Result<Comparison> {
        let finish = |Lane { rule, arrivals, outcome }| {
            drop(arrivals);
            Ok((rule, outcome.join().map_err(|_| anyhow!("the simulation of {} failed", rule.name()))?))
        };
        let outcomes = self.lanes.into_iter().map(finish).collect::<Result<_>>()?;
        Ok(Comparison { setup: self.setup, pooled_hit_rate: self.pooled.hit_rate(), outcomes })
    }
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    ensure!(
        flags.cache_tokens.len() <= MAX_CACHE_SIZES,
        "give at most {MAX_CACHE_SIZES} sizes in --cache-tokens"
    );
    let report = flags.report.as_deref().map(|path| report::Destination::check(path, flags.trace.as_deref()));
    let report = report.transpose().context("cannot write --report")?;
    let rules: Vec<_> =
        Rule::all().filter(|rule| flags.policy.is_empty() || flags.policy.contains(rule)).collect();
    let start = |block_size: NonZeroU32| {
        flags
            .cache_tokens
            .iter()
            .map(|&tokens| Race::start(flags.setup(tokens, block_size)?, &rules))
            .collect::<Result<_>>()
    };
    let (mut races, mut requests) = (Vec::<Race>::new(), 0_u64);
    let source = traffic::read(&flags, |arrival, block_size| {
        if races.is_empty() {
            races = start(block_size)?;
        }
        let arrival = Arc::new(arrival);
        races.iter_mut().for_each(|race| race.arrive(&arrival));
        requests += 1;
        Ok(())
    })?;
    ensure!(requests > 0, "{source} has no request or query; kvatlas serve --record writes queries");
    let comparisons = races.into_iter().map(Race::finish).collect::<Result<Vec<_>>>()?;

    let (mut out, traffic) = (stdout().lock(), describe_traffic(&flags, &source, requests));
    if let Some(report) = report {
        report.write(&report::page(&traffic, &comparisons)).context("cannot write --report")?;
    }
    if flags.json {
        let sizes: Vec<_> = comparisons.iter().map(Comparison::to_json).collect();
        let mut result = sizes[0].clone();
        (result["requests"], result["cache_sizes"]) = (requests.into(), sizes.into());
        writeln!(out, "{result}")?;
    } else {
        writeln!(out, "{}", printable(&traffic))?;
        for comparison in &comparisons {
            writeln!(out, "\n{}", comparison.caption())?;
            table::write(&mut out, &Comparison::HEAD, comparison.rows())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn describe_traffic(flags: &Flags, source: &str, requests: u64) -> String {
    let mut text = format!("{requests} requests from {source}");
    if flags.load != 1.0 {
        text += &format!(", at {} times their rate", flags.load);
    }
    if flags.hot_prefix > 0.0 {
        text += &format!(
            ", with one prefix of {} tokens before {}",
            flags.hot_prefix_tokens,
            table::percent(flags.hot_prefix)
        );
    }
    text + "."
}

impl Comparison {
    const HEAD: [&str; 8] = [
        "policy",
        "hit rate",
        "of pooled",
        "TTFT mean",
        "TTFT p50",
        "TTFT p99",
        "latency mean",
        "busiest worker",
    ];

    fn caption(&self) -> String {
        let Setup { workers, cache_tokens, .. } = self.setup;
        let pooled = table::percent(self.pooled_hit_rate);
        format!("{workers} workers of {cache_tokens} tokens. One pooled cache would hit {pooled}.")
    }

    fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.outcomes.iter().map(|(rule, it)| {
            let of_pooled =
                (self.pooled_hit_rate > 0.0).then(|| table::percent(it.hit_rate / self.pooled_hit_rate));
            let times =
                [it.ttft_mean, it.ttft_p50, it.ttft_p99, it.latency_mean].map(|time| format!("{time:.2} s"));
            let first = [rule.name().into(), table::percent(it.hit_rate), of_pooled.unwrap_or_default()];
            first.into_iter().chain(times).chain([table::percent(it.busiest_share)]).collect()
        })
    }

    fn to_json(&self) -> Value {
        let policies = self.outcomes.iter().map(|(rule, outcome)| (rule.name(), json!(outcome)));
        json!({
            "workers": self.setup.workers, "cache_tokens": self.setup.cache_tokens,
            "pooled_hit_rate": self.pooled_hit_rate, "policies": policies.collect::<Value>(),
        })
    }
}
