//! Each setting, defined once. Its variable and its key in the file follow from its name.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, Parser};
use kvatlas_dispatcher::Config;
use kvatlas_fleet::VerifyMode;
use kvatlas_gateway::Settings;
use kvatlas_hash::BackendChoice;
use kvatlas_route::Policy;
use tracing::Level;

use super::picker::PickerFlags;
use super::pods::PodFlags;
use super::proxy::ProxyFlags;
use super::workers::{WorkerFlags, Workers};
use crate::logging::Format;
use crate::values::{self, RotationFlags};

const MAX_THREADS: u64 = 256;

#[derive(Debug, Parser)]
#[command(mut_args = with_variable)]
pub(crate) struct Flags {
    /// A TOML file of settings. Flags and variables take precedence over it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    /// The address of the API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = values::address)]
    listen: SocketAddr,

    #[command(flatten)]
    pub(crate) workers: WorkerFlags,

    #[command(flatten)]
    pub(super) pods: PodFlags,

    /// How a worker is chosen
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = values::choice::<Policy>())]
    policy: Policy,

    /// Pair only prefill and decode workers whose known factors agree
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    enforce_handshake_compat: bool,

    /// How long a lease that is never released counts as load
    #[arg(long, value_name = "TIME", default_value = time(Config::default().lease_timeout), value_parser = values::duration)]
    lease_timeout: Duration,

    /// How often engines are asked for their load while requests are routed
    #[arg(long, value_name = "TIME", default_value = time(Config::default().load_interval), value_parser = values::duration)]
    load_interval: Duration,

    /// A model's tokenizer, as a folder or a Hugging Face name. By default the model's own. Repeatable
    #[arg(long, value_name = "MODEL=SOURCE", value_delimiter = ',', value_parser = values::pair)]
    tokenizer: Vec<(String, String)>,

    /// How long a request waits for its tokens before it is routed without them
    #[arg(long, value_name = "TIME", default_value = time(Config::default().tokenize_timeout), value_parser = values::duration)]
    tokenize_timeout: Duration,

    #[command(flatten)]
    proxy: ProxyFlags,

    #[command(flatten)]
    picker: PickerFlags,

    /// How long the proxy's and the picker's requests may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = values::duration)]
    drain_timeout: Duration,

    /// Share leases and predictions with other replicas through this Valkey or Redis
    #[arg(long, value_name = "URL", hide_env_values = true)]
    store: Option<String>,

    /// The channel of the store that the replicas use
    #[arg(long, value_name = "NAME", default_value = Config::default().store_channel)]
    store_channel: String,

    /// Write events, queries and decisions to this capture, which then holds prompts
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,

    #[command(flatten)]
    rotation: RotationFlags,

    /// Keep a snapshot here, and start from it
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The time between two snapshots
    #[arg(long, value_name = "TIME", default_value = time(Config::default().snapshot_interval), value_parser = values::duration)]
    snapshot_interval: Duration,

    /// Another replica's API, or a name for several, to start from. Repeatable; the first that answers is used
    #[arg(long, value_name = "URL", value_delimiter = ',', hide_env_values = true)]
    peer: Vec<String>,

    /// How long a warm start may wait for all peers together
    #[arg(long, value_name = "TIME", default_value = time(Config::default().peer_timeout), value_parser = values::duration)]
    peer_timeout: Duration,

    /// The bearer token that callers must send, and that is sent to peers
    #[arg(long, hide_env_values = true)]
    pub(super) token: Option<String>,

    /// A file that holds the token
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,

    /// Listen beyond loopback without a token
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    allow_unauthenticated: bool,

    /// The most that all blocks may take. Past it the coldest are dropped
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::size)]
    memory_limit: usize,

    /// The most blocks that one stream's tier may have if it announces no evictions
    #[arg(long, value_name = "COUNT", default_value = Config::default().silent_tier_blocks.to_string())]
    silent_tier_blocks: NonZeroUsize,

    /// The longest that a block counts in a tier that announces no evictions
    #[arg(long, value_name = "TIME", default_value = time(Config::default().silent_tier_age), value_parser = values::duration)]
    silent_tier_age: Duration,

    /// How long an unreachable stream keeps its blocks
    #[arg(long, value_name = "TIME", default_value = time(Config::default().forget_after), value_parser = values::duration)]
    forget_after: Duration,

    /// Check the engines' block hashes
    #[arg(long, value_name = "MODE", default_value = "sampled", value_parser = values::choice::<VerifyMode>())]
    verify: VerifyMode,

    /// Where the engines' block hashes are checked
    #[arg(long, value_name = "BACKEND", default_value = "auto", value_parser = values::choice::<BackendChoice>())]
    hash_backend: BackendChoice,

    /// A PYTHONHASHSEED to try for every worker. Repeatable
    #[arg(long, value_name = "SEED", value_delimiter = ',')]
    hash_seed: Vec<String>,

    /// Threads for each of the API, the proxy, the picker and tokenizing. By default half of the cores, from 1 to 4
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..=MAX_THREADS))]
    threads: Option<u64>,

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
        ensure!(self.token.is_none() || self.token_file.is_none(), "give --token or --token-file, not both");
        let read = |path: PathBuf| {
            std::fs::read_to_string(&path).with_context(|| format!("cannot read --token-file {path:?}"))
        };
        let from_file = self.token_file.map(read).transpose()?;
        let token =
            self.token.or(from_file).map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let is_sendable =
            |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.as_ref().is_none_or(is_sendable),
            "the token must be printable ASCII without spaces, and not empty"
        );
        let settings = Settings {
            listen: Some(self.listen),
            allow_unauthenticated: self.allow_unauthenticated,
            picker: self.picker.into_settings()?,
            proxy: self.proxy.into_settings(self.policy, &workers)?,
            drain_timeout: self.drain_timeout,
        };
        let mut config = Config::default();
        config.pods = self.pods.into_settings(self.workers.model, !self.workers.events_listen.is_empty())?;
        let may_have_url =
            config.pods.is_some() || workers.is_empty() || workers.iter().any(|(_, it)| it.url.is_some());
        config.workers = workers.into_iter().collect();
        config.events_listen = self.workers.events_listen;
        config.policy = self.policy;
        config.enforce_handshake_compat = self.enforce_handshake_compat;
        config.lease_timeout = self.lease_timeout;
        config.load_interval = self.load_interval;
        config.tokenizers = self.tokenizer.into_iter().collect();
        config.tokenize_timeout = self.tokenize_timeout;
        config.threads = self.threads.and_then(|it| NonZeroUsize::new(it as usize)).unwrap_or(config.threads);
        config.store = self.store;
        config.store_channel = self.store_channel;
        config.record = self.record;
        config.rotation = self.rotation.into();
        config.state_dir = self.state_dir;
        config.snapshot_interval = self.snapshot_interval;
        config.peers = self
            .peer
            .iter()
            .map(|text| text.parse())
            .collect::<Result<_, _>>()
            .context("cannot use --peer")?;
        config.peer_timeout = self.peer_timeout;
        config.token = token;
        config.memory_limit = self.memory_limit;
        config.silent_tier_blocks = self.silent_tier_blocks.get();
        config.silent_tier_age = self.silent_tier_age;
        config.forget_after = self.forget_after;
        config.verify = self.verify;
        config.hash_backend = self.hash_backend;
        config.hash_seeds = self.hash_seed;
        ensure!(
            may_have_url || (settings.proxy.is_none() && settings.picker.is_none()),
            "the proxy and the picker need workers with an HTTP address; a [[workers]] table takes `url` beside `events`"
        );
        Ok((config, settings))
    }
}

fn time(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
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
