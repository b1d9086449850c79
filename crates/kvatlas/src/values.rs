//! Flag values that several commands take.

use std::io::Read;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use kvatlas_capture::Rotation;
use kvatlas_fleet::{MediaItem, Prompt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MIN_SIZE: ByteSize = ByteSize::kib(64);
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_PROMPT_BYTES: u64 = 64 << 20;

pub(crate) fn duration_or_zero(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= MAX_DURATION, "it must be at most 365 days");
    Ok(duration)
}

pub(crate) fn duration(text: &str) -> Result<Duration> {
    let duration = duration_or_zero(text)?;
    ensure!(!duration.is_zero(), "it must be above zero");
    Ok(duration)
}

pub(crate) fn size(text: &str) -> Result<usize> {
    let size: ByteSize = text.parse().map_err(anyhow::Error::msg)?;
    ensure!(size >= MIN_SIZE, "it must be at least {MIN_SIZE}; give a unit, as in 512MiB");
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}

pub(crate) fn pair(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).context("it must be two parts with = between them")
}

pub(crate) fn number_in(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.with_context(|| format!("it must be a number from {} to {}", range.start(), range.end()))
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct RotationFlags {
    /// The size at which the capture is moved aside and a new part begun
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    rotate_size: usize,

    /// How many such parts to keep. By default all
    #[arg(long, value_name = "COUNT")]
    rotate_keep: Option<NonZeroUsize>,
}

impl From<RotationFlags> for Rotation {
    fn from(flags: RotationFlags) -> Self {
        Self { bytes: flags.rotate_size as u64, keep: flags.rotate_keep }
    }
}

/// A body for `/v1/score`, which may lack its model.
#[derive(Deserialize, Serialize)]
pub(crate) struct PromptFile {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) model: Option<String>,
    pub(crate) token_ids: Option<Vec<u32>>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    mm: Option<Vec<MediaItem>>,
    pub(crate) workers: Option<Vec<String>>,
    pub(crate) limit: Option<usize>,
    /// `prompt` or `messages` and their companions, which only a service can judge.
    #[serde(flatten)]
    pub(crate) text: serde_json::Map<String, Value>,
}

impl PromptFile {
    /// An array stands for `token_ids` alone.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let mut text = String::new();
            std::fs::File::open(path)?.take(MAX_PROMPT_BYTES + 1).read_to_string(&mut text)?;
            ensure!(text.len() as u64 <= MAX_PROMPT_BYTES, "it is longer than {MAX_PROMPT_BYTES} bytes");
            let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            Ok(serde_path_to_error::deserialize(if json.is_array() {
                json!({"token_ids": json})
            } else {
                json
            })?)
        };
        read().with_context(|| format!("cannot read --prompt {path:?}"))
    }

    pub(crate) fn prompt(&self) -> Result<Prompt<'_>> {
        if let Some(field) = self.text.keys().next() {
            bail!(
                "--prompt has {field:?}, but a capture takes only ids; POST /v1/tokenize gives those of a text"
            );
        }
        Ok(Prompt {
            tokens: self.token_ids.as_ref().context("--prompt has no `token_ids`")?,
            adapter: self.lora_name.as_deref(),
            salt: self.cache_salt.as_deref().filter(|salt| !salt.is_empty()),
            media: self.mm.as_deref().unwrap_or_default(),
        })
    }
}
