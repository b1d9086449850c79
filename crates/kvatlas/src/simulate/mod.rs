//! `kvatlas simulate`.

mod chart;
mod comparison;
mod flags;
mod report;
mod traffic;

use std::io::{Write, stdout};
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvatlas_sim::{Arrival, Crowd, Outcome, Pooled, Rule, Setup, Simulation};
use serde_json::Value;

use self::comparison::{Comparison, Traffic};
pub(crate) use self::flags::Flags;
use crate::reading::printable;
use crate::table;

const MAX_CASES: usize = 16;
const QUEUED_ARRIVALS: usize = 64;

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
            join(rule, outcome)
        };
        let outcomes = self.lanes.into_iter().map(finish).collect::<Result<_>>()?;
        Ok(Comparison {
            setup: self.setup,
            traffic: Traffic::OpenLoop { pooled_hit_rate: self.pooled.hit_rate() },
            outcomes,
        })
    }
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    for (flag, count) in [("--cache-tokens", flags.cache_tokens.len()), ("--users", flags.users.len())] {
        ensure!(count <= MAX_CASES, "give at most {MAX_CASES} values in {flag}");
    }
    let report = flags.report.as_deref().map(|path| report::Destination::check(path, flags.trace.as_deref()));
    let report = report.transpose().context("cannot write --report")?;
    let is_usable = |rule: &Rule| !rule.needs_sessions() || !flags.users.is_empty();
    if let Some(rule) = flags.policy.iter().find(|rule| !is_usable(rule)) {
        bail!("the policy {} needs sessions; give --users", rule.name());
    }
    let is_wanted = |rule: &Rule| flags.policy.is_empty() || flags.policy.contains(rule);
    let rules: Vec<_> = Rule::all().filter(is_usable).filter(is_wanted).collect();
    let Results { traffic, requests, comparisons } =
        if flags.users.is_empty() { replay_requests(&flags, &rules) } else { play_sessions(&flags, &rules) }?;

    let mut out = stdout().lock();
    if let Some(report) = report {
        report.write(&report::page(&traffic, &comparisons)).context("cannot write --report")?;
    }
    if flags.json {
        let first = &comparisons[0];
        let of_those = |is_alike: &dyn Fn(&Comparison) -> bool| {
            comparisons.iter().filter(|it| is_alike(it)).map(Comparison::to_json).collect::<Value>()
        };
        let mut result = first.to_json();
        result["requests"] = requests.into();
        result["cache_sizes"] = of_those(&|it| it.users() == first.users());
        result["user_counts"] =
            of_those(&|it| it.users().is_some() && it.setup.cache_tokens == first.setup.cache_tokens);
        writeln!(out, "{result}")?;
    } else {
        writeln!(out, "{}", printable(&traffic))?;
        for comparison in &comparisons {
            writeln!(out, "\n{}", comparison.caption())?;
            table::write(&mut out, &comparison.head(), comparison.rows())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

struct Results {
    /// In words.
    traffic: String,
    /// With users, each policy gets another number.
    requests: Option<u64>,
    comparisons: Vec<Comparison>,
}

fn play_sessions(flags: &Flags, rules: &[Rule]) -> Result<Results> {
    let (sessions, source) = traffic::sessions(flags)?;
    let Flags { duration, max_pause, .. } = *flags;
    let compare = |cache_tokens, users: u32| {
        let setup = flags.setup(cache_tokens, sessions.tokens_per_id())?;
        let start = |&rule: &Rule| {
            let crowd = Crowd { sessions: sessions.clone(), users: users as usize, duration, max_pause };
            Ok((rule, thread::Builder::new().spawn(move || Simulation::new(setup, rule).play(crowd))?))
        };
        // Each holds its users' prompts, so no more run at once than can make progress.
        let mut outcomes = Vec::new();
        for rules in rules.chunks(thread::available_parallelism().map_or(1, usize::from)) {
            for (rule, thread) in rules.iter().map(start).collect::<Result<Vec<_>>>()? {
                outcomes.push(join(rule, thread)?);
            }
        }
        Ok(Comparison { setup, traffic: Traffic::Users(users), outcomes })
    };
    let cases =
        flags.cache_tokens.iter().flat_map(|&tokens| flags.users.iter().map(move |&users| (tokens, users)));
    let comparisons = cases.map(|(tokens, users)| compare(tokens, users)).collect::<Result<_>>()?;
    let [duration, max_pause] = [duration, max_pause].map(humantime::format_duration);
    let mut traffic = format!("Users play {source} for {duration}, and pause for at most {max_pause}.");
    if flags.workload.is_none() {
        traffic += " Subagents are left out, and a session ends before its first prompt of more than 262,144 tokens.";
    }
    Ok(Results { traffic, requests: None, comparisons })
}

fn join(rule: Rule, thread: JoinHandle<Outcome>) -> Result<(Rule, Outcome)> {
    Ok((rule, thread.join().map_err(|_| anyhow!("the simulation of {} failed", rule.name()))?))
}

fn replay_requests(flags: &Flags, rules: &[Rule]) -> Result<Results> {
    let start = |block_size: NonZeroU32| {
        flags
            .cache_tokens
            .iter()
            .map(|&tokens| Race::start(flags.setup(tokens, block_size)?, rules))
            .collect::<Result<_>>()
    };
    let (mut races, mut requests) = (Vec::<Race>::new(), 0_u64);
    let source = traffic::read(flags, |arrival, block_size| {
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
    Ok(Results { traffic: describe_traffic(flags, &source, requests), requests: Some(requests), comparisons })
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
