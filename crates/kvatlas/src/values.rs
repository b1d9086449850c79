//! Flag values that several commands take.

use std::io::Read;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kvatlas_capture::Rotation;
pub(crate) use kvatlas_dispatcher::flags::*;
use kvatlas_fleet::{MediaItem, Prompt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MAX_PROMPT_BYTES: u64 = 64 << 20;

pub(crate) fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(max_bytes + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= max_bytes, "it is longer than {max_bytes} bytes");
    Ok(text)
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

    /// How many older parts of the capture to keep. By default all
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
            let json: Value =
                serde_json::from_str(read_text(path, MAX_PROMPT_BYTES)?.trim_start_matches('\u{feff}'))?;
            let mut this: Self = serde_path_to_error::deserialize(if json.is_array() {
                json!({"token_ids": json})
            } else {
                json
            })?;
            this.mm.iter_mut().for_each(|items| items.sort_by_key(|item| item.offset));
            Ok(this)
        };
        read().with_context(|| format!("cannot read --prompt {path:?}"))
    }

    pub(crate) fn prompt(&self) -> Result<Prompt<'_>> {
        if let Some(field) = self.text.keys().next() {
            bail!(
                "--prompt has {field:?}, but a capture takes only ids; POST /v1/tokenize gives those of a text"
            );
        }
        let tokens = self.token_ids.as_ref().context("--prompt has no `token_ids`")?;
        Ok(Prompt::new(
            tokens,
            self.lora_name.as_deref(),
            self.cache_salt.as_deref(),
            self.mm.as_deref().unwrap_or_default(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_file_means_what_it_does_to_the_api() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let item = |offset| json!({"hash": "h", "offset": offset, "length": 1});
        std::fs::write(
            &file,
            json!({"token_ids": [1, 2], "lora_name": "", "mm": [item(1), item(0)]}).to_string(),
        )
        .unwrap();
        let read = PromptFile::read(file.path()).unwrap();
        let prompt = read.prompt().unwrap();
        assert_eq!((prompt.adapter, prompt.media[0].offset), (None, 0));
    }
}
