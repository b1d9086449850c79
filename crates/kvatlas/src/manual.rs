//! `kvatlas manual` and `kvatlas completions`, which are made from the definitions of the flags.

use std::io::{Write, stdout};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

pub(crate) fn write_pages(command: Command, folder: &Path) -> Result<ExitCode> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write the manual to {folder:?}"))?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn print_completions(mut command: Command, shell: Shell) -> Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "kvatlas", &mut script);
    stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
