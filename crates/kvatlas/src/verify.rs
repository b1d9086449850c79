//! `kvatlas verify`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use kvatlas_fleet::{Caveat, HashReport, Mismatch};
use kvatlas_hash::{Backend, BackendChoice};
use serde_json::json;

use crate::playback::Track;
use crate::reading::warn;
use crate::verified::{HashFlags, Verified};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A capture or a trace, or - for standard input
    capture: PathBuf,

    /// Where the hashes are computed
    #[arg(long, default_value = "auto", value_parser = crate::values::choice::<BackendChoice>())]
    backend: BackendChoice,

    #[command(flatten)]
    hashes: HashFlags,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    crate::logging::start(tracing::Level::INFO, crate::logging::Format::Text);
    let backend = Backend::new(flags.backend).context("cannot use --backend gpu")?;
    let mut played = Verified::play(&flags.capture, flags.hashes, backend)?;
    let reports: Vec<_> = played.playback.tracks.iter().map(Track::report).collect();
    let sum = |count: fn(&HashReport) -> u64| reports.iter().map(|report| count(&report.hashes)).sum::<u64>();
    let (verified, mismatched) = (sum(|it| it.verified), sum(|it| it.mismatched));
    let unverifiable = sum(|it| it.unverifiable);
    let (algorithm, seed) = reports.iter().find_map(|report| report.hashes.scheme.clone()).unzip();
    let (cpu_blocks, gpu_blocks) =
        played.playback.verify().map_or((0, 0), |it| (it.cpu_blocks, it.gpu_blocks));
    let backend = if gpu_blocks > 0 || (flags.backend == BackendChoice::Gpu && cpu_blocks == 0) {
        "gpu"
    } else {
        "cpu"
    };
    let first = played.first_mismatch()?;
    for error in reports.iter().filter_map(|report| report.error.as_ref()) {
        warn(format!("{error}; kvatlas doctor says more"));
    }
    if reports.iter().any(|it| it.hashes.mismatched > 0 && it.caveats.contains(&Caveat::OldLayout)) {
        warn("before vLLM 0.17, events omit salts and media, so such blocks mismatch too");
    }

    let mut out = stdout().lock();
    if flags.json {
        let first = first.map(|(place, Mismatch { seq, block, announced, computed, .. })| {
            json!({"line": place.number, "seq": seq, "block": block, "announced": announced, "computed": computed})
        });
        let result = json!({
            "backend": backend, "algorithm": algorithm, "seed": seed.filter(|seed| !seed.is_empty()),
            "verified": verified, "mismatched": mismatched, "unverifiable": unverifiable, "first_mismatch": first,
        });
        writeln!(out, "{result}")?;
    } else {
        match algorithm.zip(seed) {
            Some((algorithm, seed)) if seed.is_empty() => writeln!(out, "{algorithm}, on the {backend}")?,
            Some((algorithm, seed)) => writeln!(out, "{algorithm} with the seed {seed:?}, on the {backend}")?,
            None => writeln!(
                out,
                "No known algorithm and seed fit. If PYTHONHASHSEED was set, give --hash-seed."
            )?,
        }
        writeln!(out, "{verified} blocks verified, {mismatched} mismatched, {unverifiable} unverifiable")?;
        if let Some((place, Mismatch { seq, block, announced, computed, .. })) = first {
            writeln!(
                out,
                "First mismatch: {}, batch {seq}, block {block} of its event (from 0).",
                place.within()
            )?;
            let computed = computed.map_or("something else".into(), |hash| hash.to_string());
            writeln!(out, "It is announced as {announced}, but its content hashes to {computed}.")?;
        }
    }
    Ok(if mismatched == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
