//! The command line.

mod demo;
mod doctor;
mod logging;
mod playback;
mod serve;
mod shutdown;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Tells routers how much of a prompt each LLM worker has cached.
#[derive(Parser)]
#[command(name = "kvatlas", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Follow engines' KV-cache events and serve the HTTP API
    Serve(Box<serve::Flags>),
    /// Run the service against simulated engines, and compare its scores with their hits
    Demo(demo::Flags),
    /// Recompute the block hashes in a capture, and point at the first that is wrong
    Verify(verify::Flags),
    /// Say why scores are low and what to change, for a service, an engine or a capture
    Doctor(doctor::Flags),
}

/// For a wrong call or unreadable input, as clap has it. A finding is 1.
const WRONG_CALL: u8 = 2;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        // There is nowhere left to report a closed standard error.
        writeln!(std::io::stderr(), "error: {error:#}").unwrap_or_default();
        ExitCode::from(WRONG_CALL)
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let matches = Cli::command().get_matches();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = match (Cli::from_arg_matches(&matches)?.command, matches.subcommand()) {
        (Command::Serve(flags), Some((_, given))) => runtime.block_on(serve::run(*flags, given)),
        (Command::Demo(flags), _) => runtime.block_on(demo::run(flags)),
        (Command::Verify(flags), _) => verify::run(flags),
        (Command::Doctor(flags), _) => runtime.block_on(doctor::run(flags)),
        (_, None) => anyhow::bail!("no command was given"),
    };
    // A name lookup or a peer's snapshot that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
