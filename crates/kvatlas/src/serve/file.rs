//! The configuration file. Its keys become flags, so that both are read by the same rules.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, Parser};
use kvatlas_engines::WorkerSpec;
use toml::{Table, Value};

use super::Flags;
use super::workers::{WorkerFlags, Workers};

const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) struct Merged {
    /// Of the command line, the environment and the file.
    pub(super) flags: Flags,
    pub(super) tables: Workers,
    /// The file's, apart from those that name workers.
    pub(super) other_settings: Vec<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct CommandLine<'a> {
    pub(crate) given: &'a ArgMatches,
    /// From the command's name on.
    pub(crate) arguments: &'a [OsString],
}

pub(super) fn merge(text: &str, CommandLine { given, arguments }: CommandLine) -> anyhow::Result<Merged> {
    let is_unset =
        |key: &str| given.value_source(key).is_none_or(|source| source == ValueSource::DefaultValue);
    let (mut from_file, tables) = parse(text, is_unset)?;
    let arguments = arguments.iter().cloned().chain(from_file.iter().map(Into::into));
    let flags = Flags::try_parse_from(arguments).map_err(first_line)?;
    from_file.retain(|flag| {
        !flag.starts_with("--worker=") && (flags.pods.are_given() || !flag.starts_with("--model="))
    });
    from_file.sort();
    Ok(Merged { flags, tables, other_settings: from_file })
}

/// The workers that the file names, whatever the environment says.
pub(crate) fn read_workers(path: &Path) -> anyhow::Result<(WorkerFlags, Workers)> {
    let parsed = read_text(path).and_then(|text| parse(&text, |_| true));
    let (arguments, tables) = parsed.with_context(|| format!("cannot use --config {path:?}"))?;
    Ok((Flags::parse_alone(&arguments).map_err(first_line)?.workers, tables))
}

pub(super) fn read_text(path: &Path) -> anyhow::Result<String> {
    crate::values::read_text(path, MAX_FILE_BYTES)
}

fn parse(text: &str, is_wanted: impl Fn(&str) -> bool) -> anyhow::Result<(Vec<String>, Workers)> {
    // The parser's own report quotes the line, which may hold the token.
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        anyhow!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
    })?;
    read_table(table, is_wanted)
}

pub(super) fn read_table(
    mut table: Table,
    is_wanted: impl Fn(&str) -> bool,
) -> anyhow::Result<(Vec<String>, Workers)> {
    let workers = table.remove("workers").map(workers).transpose()?.unwrap_or_default();
    let (command, mut arguments) = (Flags::command(), Vec::new());
    for (key, value) in table {
        let settings = || command.get_arguments().filter(|arg| arg.get_id() != "config");
        let Some(arg) = settings().find(|arg| arg.get_id() == &key) else {
            let known: Vec<_> = settings().map(|arg| arg.get_id().as_str()).collect();
            bail!("there is no setting {key:?}; the keys are {}, workers", known.join(", "));
        };
        let flags = as_flags(arg, value).with_context(|| format!("`{key}`"))?;
        if is_wanted(&key) {
            arguments.extend(flags);
        }
    }
    Ok((arguments, workers))
}

fn as_flags(arg: &Arg, value: Value) -> anyhow::Result<Vec<String>> {
    let takes = |name: &str| arg.get_value_names().is_some_and(|names| names[0] == name);
    let items = match (value, arg.get_action()) {
        (Value::Array(items), ArgAction::Append) => items,
        (value, _) => vec![value],
    };
    let flag = |item| {
        let text = match item {
            Value::Boolean(flag) if takes("BOOL") || takes("SWITCH") => flag.to_string(),
            _ if takes("BOOL") => bail!("it must be true or false, without quotes"),
            Value::Integer(number) if ["COUNT", "SIZE", "SEED", "PORT"].into_iter().any(takes) => {
                number.to_string()
            }
            _ if takes("COUNT") => bail!("it must be a whole number, without quotes"),
            Value::String(text) => text,
            other => bail!("it must be a string, but its type is {}", other.type_str()),
        };
        Ok(format!("--{}={text}", arg.get_long().unwrap_or_default()))
    };
    let flags = items.into_iter().map(flag).collect::<anyhow::Result<Vec<_>>>()?;
    Flags::parse_alone(&flags).map_err(first_line)?;
    Ok(flags)
}

fn workers(tables: Value) -> anyhow::Result<Workers> {
    let Value::Array(tables) = tables else { bail!("`workers` must be [[workers]] tables") };
    let worker = |table| {
        let Value::Table(mut table) = table else {
            bail!("it must be a table; addresses alone go in `worker`")
        };
        let Some(Value::String(name)) = table.remove("name") else { bail!("it needs a string `name`") };
        let spec: WorkerSpec = serde_path_to_error::deserialize(table)
            .map_err(|error| anyhow!("`{}`: {}", error.path(), error.inner().message()))?;
        spec.check_as_written(&name)?;
        Ok((name, spec))
    };
    let numbered = tables.into_iter().zip(1..);
    numbered
        .map(|(table, number)| worker(table).with_context(|| format!("[[workers]] number {number}")))
        .collect()
}

/// The rest of clap's report is about the command line.
pub(super) fn first_line(error: clap::Error) -> anyhow::Error {
    let report = error.to_string();
    let cause = report.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    anyhow!("{}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
}
