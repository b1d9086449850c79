//! `kvatlas serve`.

mod embedded;
mod file;
mod flags;
mod pods;
mod reload;
mod workers;

use std::cmp::Ordering;
use std::process::ExitCode;

use anyhow::Context;
use kvatlas_gateway::{Service, Telemetry};
use tracing::{error, info, warn};

pub use self::embedded::dispatcher_config;
pub(crate) use self::file::{CommandLine, read_workers};
pub(crate) use self::flags::Flags;
pub(crate) use self::workers::WorkerFlags;
use crate::shutdown::{Request, Signals};

pub(crate) async fn run(
    flags: Flags,
    line @ CommandLine { given, .. }: CommandLine<'_>,
) -> anyhow::Result<ExitCode> {
    let (mut flags, tables, config) = match flags.config {
        Some(path) => {
            let read = file::read_text(&path).and_then(|text| Ok((file::merge(&text, line)?, text)));
            let (merged, text) = read.with_context(|| format!("cannot use --config {path:?}"))?;
            (merged.flags, merged.tables, Some((path, text)))
        }
        None => (flags, Vec::new(), None),
    };
    // These two are one setting. A value from the file has no source here, which ranks lowest.
    match given.value_source("token").cmp(&given.value_source("token_file")) {
        Ordering::Greater => flags.token_file = None,
        Ordering::Less => flags.dispatcher.token = None,
        Ordering::Equal => {}
    }
    crate::logging::start(flags.log_level, flags.log_format);
    for variable in flags::unknown_variables() {
        warn!(variable, "this variable is not a setting");
    }
    raise_file_limit();
    let mut signals = Signals::catch()?;
    let (dispatcher, servers) = flags.into_settings(tables)?;
    let telemetry = Telemetry::start()?;
    let mut service = Service::start(dispatcher, servers).await?;
    let request = match config {
        Some((path, text)) => tokio::select! {
            request = signals.next() => request,
            never = reload::follow(&path, text, line, &mut service) => match never {},
        },
        None => signals.next().await,
    };
    info!("stopping");
    tokio::select! {
        () = service.drain(request == Request::Terminate) => {}
        _ = signals.next() => warn!("a second signal has cut off the requests under way"),
    }
    let stopped = service.stop().await;
    if let Some(telemetry) = telemetry {
        telemetry.stop().await;
    }
    Ok(match stopped {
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
