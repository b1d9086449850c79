//! `kvatlas inspect`.

mod blocks;
mod events;
mod streams;
mod summary;

use std::io::{BufWriter, Write, stdout};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use kvatlas_events::Decoder;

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
    let (reader, mut out) = (Reader::once(&flags.capture)?, BufWriter::new(stdout().lock()));
    let (mut playback, mut decoder, mut survey) = (Playback::new(), Decoder::default(), Survey::default());
    reader.read(|moment, content| {
        let played = playback.play(moment, &content)?;
        if flags.events {
            for line in events::lines(&playback, moment, &content, played, &mut decoder) {
                writeln!(out, "{line}")?;
            }
        } else {
            survey.consider(&playback, moment, &content, played, &mut decoder);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    if !flags.events {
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
