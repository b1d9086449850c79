//! `kvatlas record`.

use std::future::pending;
use std::io::{IsTerminal, Write, stderr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvatlas_capture::Tally;
use kvatlas_dispatcher::lifecycle::Running;
use kvatlas_dispatcher::{Config, VerifyMode};
use tracing::{error, info, warn};

use crate::serve::{self, WorkerFlags};
use crate::values::{self, RotationFlags};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The capture to write or append to. It holds prompts, so only its owner may read it
    capture: PathBuf,

    #[command(flatten)]
    workers: WorkerFlags,

    /// A configuration file of `serve`, whose workers are recorded if no flag names any
    #[arg(long, value_name = "FILE", conflicts_with_all = ["worker", "model", "events_listen"])]
    config: Option<PathBuf>,

    /// Stop after this long. By default at SIGINT or SIGTERM
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    rotation: RotationFlags,
}

pub(crate) async fn run(flags: Flags) -> Result<ExitCode> {
    crate::logging::start(tracing::Level::INFO, crate::logging::Format::Text);
    let (workers, tables) = match &flags.config {
        Some(path) => serve::read_workers(path)?,
        None => (flags.workers, Vec::new()),
    };
    ensure!(!workers.has_idle_model(), "--model has no --worker to apply to");
    let mut config = Config::default();
    config.workers = workers.named(tables)?.into_iter().collect();
    config.events_listen = workers.events_listen;
    config.verify = VerifyMode::Off;
    config.record = Some(flags.capture);
    config.rotation = flags.rotation.into();
    ensure!(
        !config.workers.is_empty() || !config.events_listen.is_empty(),
        "there is nothing to record; give --worker, --events-listen or --config"
    );
    serve::raise_file_limit();
    let shutdown = crate::shutdown::requested()?;
    let dispatcher = kvatlas_gateway::start_dispatcher(config).await?;
    let time_is_up = async {
        match flags.duration {
            Some(duration) => tokio::time::sleep(duration).await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = shutdown => {}
        () = time_is_up => {}
        () = show_progress(&dispatcher) => {}
    }
    let Tally { batches, losses, .. } = dispatcher.recorded().unwrap_or_default();
    if let Err(error) = dispatcher.stop().await {
        error!(%error, "stopped without saving all");
        return Ok(ExitCode::FAILURE);
    }
    info!(batches, losses, "stopped recording");
    if batches == 0 {
        warn!("no batch arrived; kvatlas doctor says why");
    }
    Ok(if losses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn show_progress(dispatcher: &Running) {
    let (pause, end) = if stderr().is_terminal() { (1, "\r") } else { (60, "\n") };
    loop {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        let batches = dispatcher.recorded().map_or(0, |tally| tally.batches);
        write!(stderr(), "{batches} batches recorded{end}").unwrap_or_default();
    }
}
