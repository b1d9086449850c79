//! `kvatlas inspect`.

mod blocks;
mod events;
mod streams;
mod summary;

use std::io::{BufWriter, Write, stdout};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use kvatlas_events::Decoder;
use serde_json::Value;

use self::summary::Survey;
use crate::playback::Playback;
use crate::reading::Reader;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A capture or a trace, or - for standard input
    capture: PathBuf,

    /// Print each event and query as a line of JSON, with the prompts' tokens
    #[arg(long)]
    events: bool,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let mut out = BufWriter::new(stdout().lock());
    if flags.events {
        read_events(&flags.capture, |line| Ok(writeln!(out, "{line}")?))?;
    } else {
        let (mut playback, mut decoder, mut survey) =
            (Playback::new(), Decoder::default(), Survey::default());
        Reader::once(&flags.capture)?.read(|moment, content| {
            let played = playback.play(moment, &content)?;
            survey.consider(&playback, moment, &content, played, &mut decoder);
            Ok(ControlFlow::Continue(()))
        })?;
        let summary = survey.conclude(&playback);
        if flags.json {
            writeln!(out, "{}", serde_json::to_string(&summary)?)
        } else {
            summary.write(&mut out)
        }?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Gives `visit` each line of `--events`, until it fails.
pub fn read_events(capture: &Path, mut visit: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let (mut playback, mut decoder) = (Playback::new(), Decoder::default());
    Reader::once(capture)?.read(|moment, content| {
        let played = playback.play(moment, &content)?;
        events::lines(&playback, moment, &content, played, &mut decoder)
            .into_iter()
            .try_for_each(&mut visit)?;
        Ok(ControlFlow::Continue(()))
    })
}
