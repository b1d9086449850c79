//! Each setting, defined once. Its variable and its key in the file follow from its name.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, Parser};
use kvatlas_dispatcher::Config;
use kvatlas_gateway::Settings;
use tracing::Level;

use super::pods::PodFlags;
use super::workers::{WorkerFlags, Workers};
use crate::logging::Format;
use crate::values::{self, RotationFlags};

#[derive(Parser)]
#[command(mut_args = |arg| with_variable(with_optional_value(arg)))]
pub(crate) struct Flags {
    /// A TOML file of settings. Flags and variables take precedence over it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) workers: WorkerFlags,

    #[command(flatten)]
    pub(super) pods: PodFlags,

    #[command(flatten)]
    servers: Settings,

    #[command(flatten)]
    pub(super) dispatcher: Config,

    /// A model's tokenizer, as a folder or a Hugging Face name. By default the model's own. Repeatable
    #[arg(long, value_name = "MODEL=SOURCE", value_delimiter = ',', value_parser = values::pair)]
    tokenizer: Vec<(String, String)>,

    #[command(flatten)]
    rotation: RotationFlags,

    /// Another replica's API, or a name for several, to start from. Repeatable; the first that answers is used
    #[arg(long, value_name = "URL", value_delimiter = ',', hide_env_values = true)]
    peer: Vec<String>,

    /// A file that holds the token
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,

    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub(super) log_level: Level,

    /// How log lines are written
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub(super) log_format: Format,
}

impl Flags {
    /// The defaults, whatever the environment says, changed by `arguments`.
    pub(super) fn parse_alone(arguments: &[String]) -> Result<Self, clap::Error> {
        let command = Self::command().no_binary_name(true).mut_args(|arg| arg.env(None));
        clap::FromArgMatches::from_arg_matches(&command.try_get_matches_from(arguments)?)
    }

    pub(super) fn named_workers(&self, tables: Workers) -> anyhow::Result<Workers> {
        ensure!(
            !self.workers.has_idle_model() || self.pods.are_given(),
            "--model has no --worker to apply to"
        );
        self.workers.named(tables)
    }

    pub(crate) fn into_settings(self, tables: Workers) -> anyhow::Result<(Config, Settings)> {
        let workers = self.named_workers(tables)?;
        let is_missing = |source: &String| source.starts_with(['/', '.', '~']) && !Path::new(source).is_dir();
        if let Some((model, source)) = self.tokenizer.iter().find(|(_, source)| is_missing(source)) {
            bail!("cannot use --tokenizer for {model:?}: {source:?} is not a folder");
        }
        let mut config = self.dispatcher;
        ensure!(
            config.token.is_none() || self.token_file.is_none(),
            "give --token or --token-file, not both"
        );
        let read = |path: PathBuf| {
            std::fs::read_to_string(&path).with_context(|| format!("cannot read --token-file {path:?}"))
        };
        let token = config.token.or(self.token_file.map(read).transpose()?);
        config.token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let is_sendable =
            |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            config.token.as_ref().is_none_or(is_sendable),
            "the token must be printable ASCII without spaces, and not empty"
        );
        config.pods = self.pods.into_settings(self.workers.model, !self.workers.events_listen.is_empty())?;
        config.workers = workers.into_iter().collect();
        config.events_listen = self.workers.events_listen;
        config.tokenizers = self.tokenizer.into_iter().collect();
        config.rotation = self.rotation.into();
        // Clap's own errors would quote any password in an address.
        config.peers =
            self.peer.iter().map(|it| it.parse()).collect::<Result<_, _>>().context("cannot use --peer")?;
        Ok((config, self.servers))
    }
}

/// A switch means true by itself, and also takes a value.
fn with_optional_value(arg: Arg) -> Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let arg = arg.action(ArgAction::Set).value_parser(BoolishValueParser::new());
    arg.num_args(0..=1).require_equals(true).default_missing_value("true")
}

fn with_variable(arg: Arg) -> Arg {
    let name = format!("KVATLAS_{}", arg.get_id().as_str().to_uppercase());
    // Templates leave variables empty. An empty token is more likely a secret that went missing.
    let is_blank = std::env::var_os(&name).is_some_and(|value| value.is_empty()) && !name.contains("TOKEN");
    if is_blank { arg } else { arg.env(name) }
}

/// Only worth a warning, since Kubernetes sets such variables for a Service named `kvatlas`.
pub(super) fn unknown_variables() -> Vec<String> {
    let command = Flags::command();
    let is_known =
        |name: &str| command.get_arguments().any(|arg| arg.get_env().is_some_and(|known| known == name));
    let is_from_kubernetes = |name: &str| name.contains("_PORT") || name.ends_with("_SERVICE_HOST");
    let names = std::env::vars_os()
        .filter(|(_, value)| !value.is_empty())
        .filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| name.starts_with("KVATLAS_") && !is_known(name) && !is_from_kubernetes(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_every_setting() {
        let manual = include_str!("../../../../docs/configuration.md");
        for arg in Flags::command().get_arguments() {
            let default = arg.get_default_values().first().map(|value| format!("`{}` ", value.display()));
            let (flag, help) = (arg.get_long().unwrap(), arg.get_help().unwrap());
            let names: Vec<_> =
                arg.get_possible_values().iter().map(|it| format!("`{}`", it.get_name())).collect();
            let is_choice = !names.is_empty() && arg.get_value_names().unwrap()[0] != "BOOL";
            let choices = if is_choice { format!(": {}", names.join(", ")) } else { String::new() };
            let row = format!("| `--{flag}` | {}| {help}{choices} |", default.unwrap_or_default());
            assert!(manual.contains(&row), "docs/configuration.md lacks this row:\n{row}");
        }
    }
}
