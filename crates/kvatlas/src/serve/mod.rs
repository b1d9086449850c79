//! `kvatlas serve`.

mod file;
mod flags;
mod proxy;
mod workers;

use std::cmp::Ordering;
use std::process::ExitCode;

use clap::ArgMatches;
use kvatlas_server::Service;
use tracing::{error, info, warn};

pub(crate) use self::file::read_workers;
pub(crate) use self::flags::Flags;
pub(crate) use self::workers::WorkerFlags;

pub(crate) async fn run(flags: Flags, given: &ArgMatches) -> anyhow::Result<ExitCode> {
    let (mut flags, tables) = match &flags.config {
        Some(path) => file::merge(path, given)?,
        None => (flags, Vec::new()),
    };
    // These two are one setting. A value from the file has no source here, which ranks lowest.
    match given.value_source("token").cmp(&given.value_source("token_file")) {
        Ordering::Greater => flags.token_file = None,
        Ordering::Less => flags.token = None,
        Ordering::Equal => {}
    }
    crate::logging::start(flags.log_level, flags.log_format);
    for variable in flags::unknown_variables() {
        warn!(variable, "this variable is not a setting");
    }
    raise_file_limit();
    let shutdown = crate::shutdown::requested()?;
    let service = Service::start(flags.into_settings(tables)?).await?;
    shutdown.await;
    info!("stopping");
    Ok(match service.stop().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!(%error, "stopped without saving all");
            ExitCode::FAILURE
        }
    })
}

/// Each stream takes up to two descriptors, and the usual soft limit is 1,024.
pub(crate) fn raise_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        warn!(%error, "cannot raise the limit on open files");
    }
}
