//! `kvatlas doctor`: what is wrong, and what to change.

mod capture;
mod live;
mod requests;
mod text;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use kvatlas_diagnosis::{Diagnosis, Group};
use serde::Serialize;
use serde_json::json;

use crate::values::PromptFile;
use crate::verified::HashFlags;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The URL of a running kvatlas or of an engine, or a capture
    #[arg(default_value = "http://127.0.0.1:8080")]
    target: String,

    /// A prompt that should hit, as a JSON array of token ids or a body for /v1/score. Text is compared with the engines' /tokenize
    #[arg(long, value_name = "FILE")]
    prompt: Option<PathBuf>,

    /// The service's bearer token
    #[arg(long, env = "KVATLAS_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// How long to listen to an engine
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    wait: Duration,

    #[command(flatten)]
    hashes: HashFlags,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Examination {
    /// How many were looked at.
    streams: usize,
    #[serde(flatten)]
    diagnosis: Diagnosis,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<Group>,
}

pub(crate) async fn run(flags: Flags) -> Result<ExitCode> {
    let prompt = flags.prompt.as_deref().map(PromptFile::read).transpose()?;
    let examination = if flags.target.contains("://") {
        live::examine(&flags.target.parse()?, flags.token, flags.wait, flags.hashes, prompt).await?
    } else {
        let (target, is_there) = (&flags.target, flags.target == "-" || Path::new(&flags.target).exists());
        anyhow::ensure!(
            is_there,
            "there is no capture {target:?}; an address must start with http:// or https://"
        );
        capture::examine(Path::new(&flags.target), flags.hashes, prompt)?
    };
    let mut out = stdout().lock();
    if flags.json {
        writeln!(out, "{}", json!(examination))?;
    } else {
        text::write(&mut out, &examination)?;
    }
    Ok(if examination.diagnosis.findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
