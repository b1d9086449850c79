//! A simulation's results as one HTML page, which loads nothing and runs nothing.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kvatlas_sim::{Outcome, Rule, Setup};
use tempfile::NamedTempFile;

use super::Comparison;
use super::chart::{self, Series};
use crate::table::percent;

const HEAD: &str = "<!doctype html>
<html lang='en'><meta charset='utf-8'><meta name='viewport' content='width=device-width'>
<title>kvatlas simulation</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #8884; white-space: nowrap }
tr > :first-child { text-align: left }
figure { display: inline-block; vertical-align: top; width: min(100%, 34rem); margin: 1.5rem 1rem 0 0 }
figcaption { font-weight: 600 }
svg { font-size: 13px; fill: currentColor }
.grid { stroke: #8884 }
</style>
<h1>kvatlas simulation</h1>
";

pub(super) struct Destination(PathBuf);

impl Destination {
    /// Fails before the simulation if the report could not be written after it.
    pub(super) fn check(path: &Path, trace: Option<&Path>) -> Result<Self> {
        let real = path.canonicalize().ok();
        ensure!(
            real.is_none() || real != trace.and_then(|it| it.canonicalize().ok()),
            "{path:?} is the trace"
        );
        // The report is renamed into place, which would replace a device, or a link that leads to no file.
        let is_new = path.symlink_metadata().is_err();
        ensure!(is_new || real.as_ref().is_some_and(|real| real.is_file()), "{path:?} is not a file");
        let destination = Self(real.unwrap_or_else(|| path.into()));
        destination.draft().map(|_| destination)
    }

    fn draft(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "there is no folder {folder:?}");
        let draft =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
        draft.map_err(|error| std::io::Error::from(error.kind())).with_context(|| format!("{:?}", self.0))
    }

    pub(super) fn write(&self, page: &str) -> Result<()> {
        let mut draft = self.draft()?;
        draft.write_all(page.as_bytes())?;
        Ok(draft.persist(&self.0).map(drop)?)
    }
}

pub(super) fn page(traffic: &str, comparisons: &[Comparison]) -> String {
    let traffic = traffic.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let Some(first) = comparisons.first() else { return String::new() };
    let model = describe_model(&first.setup);
    let sizes: Vec<_> = comparisons.iter().filter(|it| it.users() == first.users()).collect();
    let crowds: Vec<_> =
        comparisons.iter().filter(|it| it.setup.cache_tokens == first.setup.cache_tokens).collect();
    let overviews =
        [(crowds.len() > 1).then(|| by_users(crowds)), (sizes.len() > 1).then(|| by_cache_size(sizes))];
    let overviews: String = overviews.into_iter().flatten().collect();
    format!(
        "{HEAD}<p>{traffic}</p>\n<p>{model}</p>\n{overviews}{}</html>\n",
        comparisons.iter().map(section).collect::<String>()
    )
}

fn describe_model(setup: &Setup) -> String {
    let Setup {
        block_size,
        offload_tokens,
        step_tokens,
        prefill_tokens_per_second,
        output_token_time,
        context_token_time,
        batch_slowdown,
        event_delay,
        replicas,
        ..
    } = setup;
    format!(
        "These figures come from a model, not from engines. Each worker has an LRU cache in blocks of {block_size} \
         tokens, and an offload tier of {offload_tokens} tokens. It batches its requests, and prefills up to {step_tokens} \
         tokens in a step at {prefill_tokens_per_second} tokens a second. An output token takes {output_token_time:?}, \
         {} more for each other request, and {context_token_time:?} for each token of the batch's contexts. Events reach \
         the index after {event_delay:?}. Replicas of kvatlas: {replicas}{}. TTFT is the time to the first token.",
        percent(*batch_slowdown),
        if setup.shares_leases { ", sharing their leases" } else { "" }
    )
}

fn section(comparison: &Comparison) -> String {
    let head: String = comparison.head().iter().map(|name| format!("<th>{name}")).collect();
    let rows: String = comparison.rows().map(|row| format!("<tr><td>{}\n", row.join("<td>"))).collect();
    let of_each = |value: fn(&Outcome) -> f64| {
        comparison.outcomes.iter().map(|(rule, outcome)| (rule.name(), value(outcome))).collect::<Vec<_>>()
    };
    let mut hit_rates = of_each(|it| it.hit_rate);
    hit_rates.extend(comparison.pooled_hit_rate().map(|rate| ("pooled", rate)));
    let seconds = |time| format!("{time:.2} s");
    [
        format!("<h2>{}</h2>\n<table><tr>{head}\n{rows}</table>\n", comparison.caption()),
        chart::bars("Hit rate", &hit_rates, percent),
        chart::bars("Mean TTFT", &of_each(|it| it.ttft_mean), seconds),
        chart::bars("99th percentile of TTFT", &of_each(|it| it.ttft_p99), seconds),
        distribution(comparison),
    ]
    .concat()
}

fn distribution(Comparison { outcomes, .. }: &Comparison) -> String {
    let points = |it: &Outcome| {
        it.ttft_percentiles.iter().zip(0..).map(|(&time, at)| (time, f64::from(at) / 100.0)).collect()
    };
    let series: Vec<_> =
        outcomes.iter().map(|(rule, it)| Series { name: rule.name(), points: points(it) }).collect();
    let longest = series.iter().flat_map(|it| &it.points).map(|point| point.0).fold(0.1, f64::max);
    let last = longest.log10().ceil() as i32;
    let ticks: Vec<_> = ((last - 5).max(-2)..=last)
        .map(|power| 10_f64.powi(power))
        .map(|it| (it, format!("{it} s")))
        .collect();
    chart::shares("Requests with their first token by then", &series, &ticks)
}

/// A line for each policy.
fn lines(comparisons: &[&Comparison], x: impl Fn(&Comparison) -> f64, y: fn(&Outcome) -> f64) -> Vec<Series> {
    let line = |(at, (rule, _)): (usize, &(Rule, _))| Series {
        name: rule.name(),
        points: comparisons.iter().map(|it| (x(it), y(&it.outcomes[at].1))).collect(),
    };
    comparisons[0].outcomes.iter().enumerate().map(line).collect()
}

fn by_users(mut sorted: Vec<&Comparison>) -> String {
    sorted.sort_by_key(|it| it.users());
    let users = |it: &Comparison| f64::from(it.users().unwrap_or(1));
    let ticks: Vec<_> = sorted.iter().map(|it| (users(it), users(it).to_string())).collect();
    let rate = |rate| format!("{rate:.2}");
    [
        chart::lines(
            "Turns a second, by the number of users",
            &lines(&sorted, users, |it| it.turns),
            &ticks,
            rate,
        ),
        chart::lines(
            "Goodput, by the number of users",
            &lines(&sorted, users, |it| it.goodput),
            &ticks,
            rate,
        ),
        chart::shares("Hit rate, by the number of users", &lines(&sorted, users, |it| it.hit_rate), &ticks),
    ]
    .concat()
}

fn by_cache_size(mut sorted: Vec<&Comparison>) -> String {
    sorted.sort_by_key(|it| it.setup.cache_tokens);
    let size = |it: &Comparison| it.setup.cache_tokens as f64;
    let mut series = lines(&sorted, size, |it| it.hit_rate);
    let pooled: Option<_> = sorted.iter().map(|it| Some((size(it), it.pooled_hit_rate()?))).collect();
    series.extend(pooled.map(|points| Series { name: "pooled", points }));
    let label =
        |tokens: f64| if tokens < 1e6 { format!("{}k", tokens / 1e3) } else { format!("{}M", tokens / 1e6) };
    let ticks: Vec<_> = sorted.iter().map(|it| (size(it), label(size(it)))).collect();
    chart::shares("Hit rate by the tokens in each cache", &series, &ticks)
}
