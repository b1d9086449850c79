//! `kvatlas simulate`.

mod comparison;
mod flags;
mod recorded;
mod report;
mod results;
mod runs;
mod sizing;
mod tables;
mod traffic;

use std::cmp::Reverse;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use kvatlas_sim::{Rule, Setup};

use self::comparison::Case;
pub(crate) use self::flags::Flags;
use self::flags::MAX_WORKERS;
use self::results::Results;
use self::sizing::Sizing;
use self::traffic::Traffic;

const MAX_CASES: usize = 16;

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let lists = [
        ("--cache-tokens", flags.cache_tokens.len()),
        ("--workers", flags.workers.len()),
        ("--users", flags.users.len()),
    ];
    for (flag, count) in lists {
        ensure!(count <= MAX_CASES, "give at most {MAX_CASES} values in {flag}");
    }
    let report = flags.report.as_deref().map(|path| report::Destination::check(path, flags.trace.as_deref()));
    let report = report.transpose().context("cannot write --report")?;
    let rules = rules(&flags)?;
    let (traffic, source) = Traffic::open(&flags)?;
    let results = study(&traffic, &source, &flags, &rules)?;
    if let Some(report) = report {
        report.write(&report::page(&results)).context("cannot write --report")?;
    }
    let mut out = stdout().lock();
    if flags.json { writeln!(out, "{}", results.to_json()) } else { results.write(&mut out) }?;
    Ok(ExitCode::SUCCESS)
}

fn rules(flags: &Flags) -> Result<Vec<Rule>> {
    let is_usable = |rule: &Rule| !rule.needs_sessions() || !flags.users.is_empty();
    if let Some(rule) = flags.policy.iter().find(|rule| !is_usable(rule)) {
        bail!("the policy {} needs sessions; give --users", rule.name());
    }
    let is_wanted = |rule: &Rule| flags.policy.is_empty() || flags.policy.contains(rule);
    Ok(Rule::all().filter(is_usable).filter(is_wanted).collect())
}

fn study<'a>(traffic: &'a Traffic, source: &str, flags: &Flags, rules: &[Rule]) -> Result<Results<'a>> {
    let users: Vec<_> =
        flags.users.iter().copied().map(Some).chain(flags.users.is_empty().then_some(None)).collect();
    let with_users = |setup| users.iter().map(move |&users| Case { setup, users });
    let cases = flags.setups(traffic.setup(flags))?.into_iter().flat_map(with_users);
    let mut comparisons =
        cases.map(|case| traffic.compare(flags, case, rules)).collect::<Result<Vec<_>>>()?;
    let asked_for = comparisons.len();
    let recorded = if let Traffic::Recorded(recorded) = traffic { Some(&**recorded) } else { None };
    if let Some(recorded) = recorded.filter(|_| flags.workers.is_empty() && flags.cache_tokens.is_empty()) {
        let rule = if rules.contains(&recorded.rule) { recorded.rule } else { rules[0] };
        for setup in larger_fleets(comparisons[0].case.setup) {
            comparisons.push(traffic.compare(flags, Case { setup, users: None }, &[rule])?);
        }
    }
    // The search takes several runs, so it is made only where its answer is the point.
    let is_sized = |case: &Case| {
        (flags.report.is_some() || recorded.is_some())
            && case.setup.workers == comparisons[0].case.setup.workers
    };
    let mut sized: Vec<_> = comparisons.iter().map(|it| it.case).filter(is_sized).collect();
    sized.sort_by_key(|it| Reverse(it.users));
    Ok(Results {
        traffic: traffic.describe(flags, source, comparisons[0].requests),
        target_share: flags.target_share,
        sizings: sized.into_iter().map(|case| Sizing::search(traffic, flags, case)).collect::<Result<_>>()?,
        recorded,
        comparisons,
        asked_for,
    })
}

/// With twice and four times the cache, and with half as many workers again and twice as many.
fn larger_fleets(setup: Setup) -> Vec<Setup> {
    let with_cache = [2, 4].map(|factor| Setup { cache_tokens: setup.cache_tokens * factor, ..setup });
    let mut counts = [3, 4].map(|halves| (setup.workers.get() * halves).div_ceil(2)).to_vec();
    counts.dedup();
    let counts = counts.into_iter().filter(|&count| count <= MAX_WORKERS).filter_map(NonZeroUsize::new);
    with_cache.into_iter().chain(counts.map(|workers| Setup { workers, ..setup })).collect()
}
