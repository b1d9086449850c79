//! A prompt, and the keys of its blocks.

use serde::{Deserialize, Serialize};

use crate::{BlockKey, Geometry, KeySeed};

/// Everything about a request that decides which cached blocks it can use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prompt<'a> {
    pub tokens: &'a [u32],
    pub adapter: Option<&'a str>,
    pub salt: Option<&'a str>,
    /// In the order of their offsets.
    pub media: &'a [MediaItem],
}

/// An image or other item, and the placeholder tokens that stand for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MediaItem {
    #[serde(rename = "hash")]
    pub id: String,
    pub offset: u32,
    pub length: u32,
}

/// How an engine puts media into a block's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaForm {
    /// The identifier and its offset, as vLLM does from 0.19.
    Placed,
    /// The identifier alone, as vLLM 0.17 and 0.18 do.
    Bare,
}

impl<'a> Prompt<'a> {
    /// An empty adapter or salt is none, as it is to engines.
    #[inline]
    pub fn new(
        tokens: &'a [u32],
        adapter: Option<&'a str>,
        salt: Option<&'a str>,
        media: &'a [MediaItem],
    ) -> Self {
        let [adapter, salt] = [adapter, salt].map(|name| name.filter(|name| !name.is_empty()));
        Self { tokens, adapter, salt, media }
    }

    /// The forms in which workers may hold this prompt. Their keys differ from the first item on.
    pub fn media_forms(&self) -> &'static [MediaForm] {
        if self.media.is_empty() { &[MediaForm::Placed] } else { &[MediaForm::Placed, MediaForm::Bare] }
    }

    /// Extends `keys`, which holds this prompt's first keys, to `blocks` of them.
    pub(crate) fn extend_keys(
        &self,
        geometry: Geometry,
        form: MediaForm,
        blocks: usize,
        keys: &mut Vec<BlockKey>,
    ) {
        let (size, first) = (geometry.block_tokens(), keys.len());
        let seed = self.adapter.map_or(KeySeed::BASE, KeySeed::of_adapter);
        let tokens = &self.tokens[first * size..blocks * size];
        BlockKey::extend(keys, tokens, size, seed);
        if geometry.lookahead > 0 {
            for (block, key) in keys.iter_mut().enumerate().skip(first) {
                *key = key.with_lookahead(&self.tokens[(block + 1) * size..][..geometry.lookahead as usize]);
            }
        }
        for item in self.media {
            let (start, id) = (item.offset as usize, item.id.as_bytes());
            let end_block = (start + item.length as usize).div_ceil(size);
            for (block, key) in keys.iter_mut().enumerate().take(end_block).skip(first.max(start / size)) {
                *key = match form {
                    MediaForm::Placed => key.with_media(id, start as i64 - (block * size) as i64),
                    MediaForm::Bare => key.with_text(id),
                };
            }
        }
        if let (0, Some(salt), Some(key)) = (first, self.salt, keys.first_mut()) {
            *key = key.with_text(salt.as_bytes());
        }
    }
}
