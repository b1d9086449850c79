//! `kvatlas replay`.

mod check;
mod publish;
mod stop;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use kvatlas_fleet::Score;
use serde_json::json;

use self::check::Check;
use self::stop::StopFlags;
use crate::playback::{Playback, Track};
use crate::reading::Reader;
use crate::table;
use crate::values::PromptFile;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A capture or a trace, or - for standard input
    capture: PathBuf,

    /// Compare the index's answer to each recorded query with the recorded one
    #[arg(long, conflicts_with_all = ["prompt", "publish"])]
    check: bool,

    /// Score this at the end: a JSON array of token ids, or a body for /v1/score
    #[arg(long, value_name = "FILE", conflicts_with = "publish")]
    prompt: Option<PathBuf>,

    #[command(flatten)]
    stop: StopFlags,

    #[command(flatten)]
    publishing: publish::Flags,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    if let Some(endpoint) = &flags.publishing.publish {
        let reader = Reader::repeatable(&flags.capture)?;
        return publish::run(&reader, endpoint, &flags.publishing, &flags.stop, flags.json);
    }
    let prompt = flags.prompt.as_deref().map(PromptFile::read).transpose()?;
    let (reader, mut check) = (Reader::once(&flags.capture)?, flags.check.then(Check::default));
    let playback = flags.stop.play(&reader, |playback, moment, content, _| {
        check.as_mut().map_or(Ok(()), |check| check.consider(playback, moment, content))
    })?;
    match (check, prompt) {
        (Some(check), _) => return check.conclude(reader.name(), flags.json),
        (_, Some(prompt)) => print_scores(&playback, &prompt, flags.json)?,
        _ => print_streams(&playback, flags.json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print_scores(playback: &Playback, prompt: &PromptFile, as_json: bool) -> Result<()> {
    let row = |it: &Score| {
        let worker = it.stream.worker();
        json!({"worker": worker, "rank": it.rank, "state": it.state.name(), "cached_tokens": it.hit.total()})
    };
    let is_wanted = |it: &&Score| {
        prompt.workers.as_ref().is_none_or(|names| names.iter().any(|name| name == it.stream.worker()))
    };
    let model = playback.model_for(prompt.model.as_deref())?;
    let (rows, has_known_cache): (Vec<_>, _) = playback.fleet.score(model, prompt.prompt()?, |it| {
        let rows = it.rows.iter().filter(is_wanted).take(prompt.limit.unwrap_or(usize::MAX));
        (rows.map(row).collect(), it.has_known_cache())
    })?;
    let mut out = stdout().lock();
    if as_json {
        writeln!(out, "{}", json!({"scores": rows}))?;
    } else if !has_known_cache {
        writeln!(
            out,
            "No worker could be scored, since no stream is connected and caught up at that point."
        )?;
    } else if rows.is_empty() {
        writeln!(out, "No worker has any of the prompt cached.")?;
    } else {
        table::write(&mut out, &["worker", "rank", "state", "cached tokens"], rows)?;
    }
    Ok(())
}

fn print_streams(playback: &Playback, as_json: bool) -> Result<()> {
    let (mut out, open) = (stdout().lock(), playback.open_tracks());
    if as_json {
        let row = |track: &Track| {
            let report = track.report();
            json!({
                "worker": track.stream.worker(), "rank": report.rank, "state": report.state.name(),
                "last_seq": report.last_seq, "blocks": report.blocks, "offloaded_blocks": report.offloaded_blocks,
            })
        };
        return Ok(writeln!(out, "{}", json!({"streams": open.map(row).collect::<Vec<_>>()}))?);
    }
    let row = |track: &Track| {
        let report = track.report();
        (track.label(), report.state.name(), report.last_seq, report.blocks, report.offloaded_blocks)
    };
    Ok(table::write(&mut out, &["stream", "state", "last batch", "blocks", "offloaded"], open.map(row))?)
}
