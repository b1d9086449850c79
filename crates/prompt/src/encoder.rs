//! The library that turns one piece of text into ids.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use tracing::debug;

/// `fastokens` starts up to 32 threads for long texts unless this is 1, and each keeps a cache of its own.
pub const THREADS_VARIABLE: &str = "FASTOKENS_BPE_THREADS";

/// It has the things at which tokenizers tend to differ.
const PROBE: &str = " Don't  STOP'LL\tfooBar_baz(1234567.89);\r\n\n   \n/x e\u{301} é ﬁ ß İ 发票。カナ 한글 ١٢٣ नमस्ते 👩‍🍳\u{a0}\0 ";
const MAX_PROBED_TOKENS: usize = 512;

pub(crate) enum Encoder {
    Fast(Box<fastokens::Tokenizer>),
    /// For a pipeline that `fastokens` lacks, or in which it differs.
    Reference(Box<tokenizers::Tokenizer>),
}

impl Encoder {
    pub(crate) fn like(reference: tokenizers::Tokenizer) -> Self {
        let added = reference.get_added_tokens_decoder();
        let mut added = Vec::from_iter(added.iter());
        added.sort_unstable_by_key(|(id, _)| **id);
        let around =
            added.iter().take(MAX_PROBED_TOKENS).map(|(_, it)| format!("{0}a{0} b {0}\n{0}{0}", it.content));
        let probes: Vec<_> = around.chain([PROBE.into(), PROBE.trim().into()]).collect();
        let fast = catch_unwind(AssertUnwindSafe(|| convert(&reference))).ok().flatten();
        let reference = Self::Reference(reference.into());
        let agrees = |fast: &Self| {
            probes.iter().all(|text| {
                let ids = reference.encode(text).unwrap_or_default();
                fast.encode(text).is_ok_and(|it| it == ids)
                    && [false, true]
                        .iter()
                        .all(|&skips| fast.decode(&ids, skips) == reference.decode(&ids, skips))
            })
        };
        fast.filter(agrees).unwrap_or_else(|| {
            debug!("this tokenizer runs on the slower library");
            reference
        })
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        match self {
            Self::Fast(inner) => inner.encode(text).map_err(|error| error.to_string()),
            Self::Reference(inner) => inner
                .encode_fast(text, false)
                .map(|it| it.get_ids().into())
                .map_err(|error| error.to_string()),
        }
    }

    /// Without looking for added tokens.
    pub(crate) fn encode_ordinary(&self, text: &str) -> Result<Vec<u32>, String> {
        match self {
            Self::Fast(inner) => inner.encode_ordinary(text).map_err(|error| error.to_string()),
            Self::Reference(_) => Err("a message spells a special token".into()),
        }
    }

    pub(crate) fn decode(&self, ids: &[u32], skips_special: bool) -> Option<String> {
        match self {
            Self::Fast(inner) => inner.decode(ids, skips_special).ok(),
            Self::Reference(inner) => inner.decode(ids, skips_special).ok(),
        }
    }
}

fn convert(reference: &tokenizers::Tokenizer) -> Option<Encoder> {
    let mut file = serde_json::to_value(reference).ok()?;
    file["post_processor"] = Value::Null;
    Some(Encoder::Fast(fastokens::Tokenizer::from_json(file).ok()?.into()))
}
