//! The command line, which the binary and the Python package both run.

// No interface for other programs.
#![doc(hidden)]

mod demo;
mod doctor;
mod inspect;
mod logging;
mod manual;
mod playback;
mod reading;
mod record;
mod relay;
mod replay;
mod serve;
mod shutdown;
mod simulate;
mod table;
mod values;
mod verified;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use kvatlas_prompt::THREADS_VARIABLE;

pub use self::inspect::read_events;
pub use self::serve::dispatcher_config;

/// Tells routers how much of a prompt each LLM worker has cached.
#[derive(Parser)]
#[command(name = "kvatlas", version, after_long_help = EXIT_CODES)]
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
    /// Read a TensorRT-LLM server's events once, and publish them over ZMQ for any number of replicas
    Relay(relay::Flags),
    /// Write engines' event streams to a capture
    Record(record::Flags),
    /// Summarise a capture, or print its events
    Inspect(inspect::Flags),
    /// Run a capture through the index, or publish it again
    Replay(replay::Flags),
    /// Compare routing policies and sizes of a simulated fleet, or ask what a recorded one would do
    Simulate(Box<simulate::Flags>),
    /// Recompute the block hashes in a capture, and point at the first that is wrong
    Verify(verify::Flags),
    /// Say what is wrong and what to change, for a service, an engine or a capture
    Doctor(doctor::Flags),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    Manual {
        /// It is created if need be
        folder: std::path::PathBuf,
    },
}

const EXIT_CODES: &str = "The exit code is 0 for success, 1 for a finding or for something that could not be saved, \
    and 2 for a wrong call or unreadable input.";
/// For a wrong call or unreadable input, as clap has it. A finding is 1.
const WRONG_CALL: u8 = 2;

/// Call it before the process has a second thread. The first of the arguments is the program's name.
pub fn main(arguments: Vec<OsString>) -> ExitCode {
    run(arguments).unwrap_or_else(|error| {
        // A reader such as `head` has had enough.
        if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        // There is nowhere left to report a closed standard error.
        writeln!(io::stderr(), "error: {error:#}").unwrap_or_default();
        ExitCode::from(WRONG_CALL)
    })
}

/// Prompts are tokenized on `--threads` threads, and no others.
#[expect(unsafe_code, reason = "the library has no other setting for it")]
fn keep_tokenizers_to_their_threads() {
    if std::env::var_os(THREADS_VARIABLE).is_none() {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var(THREADS_VARIABLE, "1") };
    }
}

fn run(arguments: Vec<OsString>) -> anyhow::Result<ExitCode> {
    keep_tokenizers_to_their_threads();
    let matches = Cli::command().get_matches_from(&arguments);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = match (Cli::from_arg_matches(&matches)?.command, matches.subcommand()) {
        (Command::Serve(flags), Some((_, given))) => {
            runtime.block_on(serve::run(*flags, serve::CommandLine { given, arguments: &arguments[1..] }))
        }
        (Command::Demo(flags), _) => runtime.block_on(demo::run(flags)),
        (Command::Relay(flags), _) => runtime.block_on(relay::run(flags)),
        (Command::Record(flags), _) => runtime.block_on(record::run(flags)),
        (Command::Inspect(flags), _) => inspect::run(flags),
        (Command::Replay(flags), _) => replay::run(flags),
        (Command::Simulate(flags), _) => simulate::run(*flags),
        (Command::Verify(flags), _) => verify::run(flags),
        (Command::Doctor(flags), _) => runtime.block_on(doctor::run(flags)),
        (Command::Completions { shell }, _) => manual::print_completions(Cli::command(), shell),
        (Command::Manual { folder }, _) => manual::write_pages(Cli::command(), &folder),
        (_, None) => anyhow::bail!("no command was given"),
    };
    // A name lookup or a peer's snapshot that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
