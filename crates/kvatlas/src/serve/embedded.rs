//! The settings of a dispatcher inside another program. They have the configuration file's keys, and are read by its rules.

use anyhow::{Context, Result, ensure};
use clap::{Args, CommandFactory};
use kvatlas_dispatcher::Config;
use kvatlas_gateway::Settings;
use serde_json::{Map, Value, json};

use super::{Flags, file};

/// A time may also be a number of seconds.
pub fn dispatcher_config(mut settings: Map<String, Value>) -> Result<Config> {
    let (all, of_servers) = (Flags::command(), Settings::augment_args(clap::Command::default()));
    for (key, value) in &mut settings {
        let is_for_serve = key.starts_with("log_") || of_servers.get_arguments().any(|it| it.get_id() == key);
        ensure!(!is_for_serve, "`{key}` is a setting of kvatlas serve, and would do nothing here");
        let names = all.get_arguments().find(|it| it.get_id() == key).and_then(|it| it.get_value_names());
        if let Some(seconds) = value.as_f64().filter(|_| names.is_some_and(|it| it[0] == "TIME")) {
            *value = json!(format!("{}us", (seconds * 1e6).round()));
        }
    }
    let table = toml::Table::try_from(settings).context("a setting has a value that none takes")?;
    let (arguments, workers) = file::read_table(table, |_| true)?;
    Ok(Flags::parse_alone(&arguments).map_err(file::first_line)?.into_settings(workers)?.0)
}
