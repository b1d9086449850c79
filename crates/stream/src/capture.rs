//! Recorded streams, in the JSON Lines that `docs/verification.md` describes.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use base64::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use thiserror::Error;

use crate::Published;

#[derive(Debug, Default)]
pub struct Capture {
    pub meta: CaptureMeta,
    pub messages: Vec<Recorded>,
}

/// What the recorder knew of the engine.
#[derive(Debug, Default, Deserialize)]
pub struct CaptureMeta {
    pub hash_algo: Option<String>,
    pub hash_seed: Option<String>,
    pub lora_paths: Option<BTreeMap<String, String>>,
}

#[derive(Debug)]
pub struct Recorded {
    /// From 1.
    pub line: usize,
    frames: Vec<Vec<u8>>,
}

impl Recorded {
    /// `None` if the engine's message was malformed.
    pub fn published(&self) -> Option<Published<'_>> {
        Published::from_frames(&self.frames.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }
}

#[derive(Debug, Error)]
pub enum CaptureError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: String },
    #[error("it has no line of the kind `message`")]
    Empty,
}

impl Capture {
    pub fn read(input: impl BufRead) -> Result<Self, CaptureError> {
        let mut capture = Self::default();
        for (bytes, line) in input.split(b'\n').zip(1..) {
            let bytes = bytes?;
            let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            if !json.is_empty() {
                capture.add(json, line).map_err(|cause| CaptureError::Line { line, cause })?;
            }
        }
        if capture.messages.is_empty() { Err(CaptureError::Empty) } else { Ok(capture) }
    }

    fn add(&mut self, json: &[u8], line: usize) -> Result<(), String> {
        let not_json =
            |error: serde_json::Error| format!("it is not UTF-8 JSON, from column {}", error.column());
        let record: Value = serde_json::from_slice(json).map_err(not_json)?;
        match record["kind"].as_str() {
            Some("meta") => self.meta = serde_json::from_value(record).map_err(|error| error.to_string())?,
            Some("message") => {
                let decode = |frame: &Value| BASE64_STANDARD.decode(frame.as_str()?).ok();
                let frames =
                    record["frames"].as_array().and_then(|frames| frames.iter().map(decode).collect());
                self.messages
                    .push(Recorded { line, frames: frames.ok_or("`frames` is not an array of base64")? });
            }
            Some("query") => {}
            _ => return Err("`kind` is not meta, message or query".into()),
        }
        Ok(())
    }
}
