//! The values that flags take.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, Command};
use strum::VariantNames;

use crate::config::MAX_TIME;

const MIN_SIZE: ByteSize = ByteSize::kib(64);

pub(crate) fn time(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

pub fn duration_or_zero(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= MAX_TIME, "it must be at most 365 days");
    Ok(duration)
}

pub fn duration(text: &str) -> Result<Duration> {
    let duration = duration_or_zero(text)?;
    ensure!(!duration.is_zero(), "it must be above zero");
    Ok(duration)
}

pub fn size(text: &str) -> Result<usize> {
    let size: ByteSize = text.parse().map_err(anyhow::Error::msg)?;
    ensure!(size >= MIN_SIZE, "it must be at least {MIN_SIZE}; give a unit, as in 512MiB");
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}

pub fn address(text: &str) -> Result<SocketAddr> {
    text.parse().ok().context("it must be an IP address and a port, as in 127.0.0.1:8080")
}

/// One of an enum's names, which the help and the completions then list.
pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    AnyCase(PossibleValuesParser::new(T::VARIANTS)).try_map(|name| name.parse())
}

/// `on` or `off`, for which `true` and `false` will do.
pub fn switch() -> impl TypedValueParser<Value = bool> {
    let values = [PossibleValue::new("on").alias("true"), PossibleValue::new("off").alias("false")];
    AnyCase(PossibleValuesParser::new(values)).map(|value| ["on", "true"].contains(&&*value))
}

/// Reads a value in lower case.
#[derive(Clone)]
pub struct AnyCase<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for AnyCase<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.0.parse_ref(command, arg, &value.to_ascii_lowercase())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
