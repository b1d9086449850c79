//! Logs, on standard error.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn start(level: Level, format: Format) {
    // What libraries log below warnings may hold the bytes of a request.
    let targets = Targets::new().with_default(level.min(Level::WARN)).with_target("kvatlas", level);
    let targets = targets.with_target(kvatlas_gateway::ACCESS_LOG, Level::INFO);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines.with_filter(targets)).init();
}
