//! A tokenizer that remembers the pieces of texts.
//!
//! `tokenizers` first finds the added tokens in a text, and then treats each stretch between them
//! by itself. So a text may be cut before such a token, unless the match looks at what precedes
//! it. Each piece then gives the ids that it gives in place.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use fastokens::TiktokenConfig;
use fastokens::tiktoken::parse_tiktoken_model;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};
use tokenizers::AddedToken;

use crate::chat::Object;
use crate::encoder::Encoder;
use crate::{Reason, Shortfall};

/// `tokenizers` takes about a hundred times a piece's size in memory.
const MAX_PIECE_BYTES: usize = 2 << 20;
const CACHE_BYTES: u64 = 64 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 96;

pub(crate) struct Tokenizer {
    encoder: Encoder,
    /// Those that are found before any normalising, and the finder for them.
    added: Vec<AddedToken>,
    finder: AhoCorasick,
    /// What `add_special_tokens` puts before and after a text.
    pub(crate) wrapping: (Vec<u32>, Vec<u32>),
    cache: Cache<String, Arc<[u32]>, ByBytes>,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<String, Arc<[u32]>> for ByBytes {
    fn weight(&self, piece: &String, ids: &Arc<[u32]>) -> u64 {
        (piece.len() + size_of_val(&**ids) + ENTRY_OVERHEAD_BYTES) as u64
    }
}

impl Tokenizer {
    pub(crate) fn new(mut inner: tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        inner.with_truncation(None)?.with_padding(None);
        let added: Vec<_> = inner
            .get_added_tokens_decoder()
            .into_values()
            .filter(|it| !it.normalized && !it.content.is_empty())
            .collect();
        let probe = inner.encode("a", true)?;
        let ids = probe.get_ids();
        let is_wrapping = probe.get_special_tokens_mask();
        let before = is_wrapping.iter().take_while(|&&is| is == 1).count();
        let after = is_wrapping[before..].iter().rev().take_while(|&&is| is == 1).count();
        let wrapping = (ids[..before].to_vec(), ids[ids.len() - after..].to_vec());
        Self::of(Encoder::like(inner), added, wrapping)
    }

    /// From a tiktoken.model, with the special tokens that its tokenizer_config.json names.
    pub(crate) fn of_kimi(ranks: &[u8], config: &Object) -> tokenizers::Result<Self> {
        let ranks = parse_tiktoken_model(str::from_utf8(ranks)?).map_err(|error| error.to_string())?;
        let listed = config.get("added_tokens_decoder").and_then(|it| it.as_object()).into_iter().flatten();
        let named =
            listed.filter_map(|(id, it)| Some((id.parse().ok()?, it["content"].as_str()?.to_owned())));
        let config = TiktokenConfig::kimi(ranks.len() as u32, named);
        let added =
            config.special_tokens.iter().map(|(content, _)| AddedToken::from(content, true)).collect();
        let inner = fastokens::Tokenizer::from_tiktoken_ranks(&ranks, config).map_err(|it| it.to_string())?;
        Self::of(Encoder::Fast(inner.into()), added, Default::default())
    }

    fn of(
        encoder: Encoder,
        added: Vec<AddedToken>,
        wrapping: (Vec<u32>, Vec<u32>),
    ) -> tokenizers::Result<Self> {
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|it| &it.content))?;
        // A shard must have room for the longest piece.
        let options = OptionsBuilder::new()
            .shards(4)
            .weight_capacity(CACHE_BYTES)
            .estimated_items_capacity(1 << 16)
            .build()?;
        let cache = Cache::with_options(options, ByBytes, Default::default(), Default::default());
        Ok(Self { encoder, added, finder, wrapping, cache })
    }

    pub(crate) fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let mut whole_word_end = None;
        let cuts = self.finder.find_iter(text).filter_map(move |found| {
            let token = &self.added[found.pattern()];
            // A token that must be a whole word looks at its neighbours, and one before may strip white space.
            let is_looked_at =
                whole_word_end == Some(found.start()) || token.content.starts_with(char::is_whitespace);
            whole_word_end = token.single_word.then_some(found.end());
            (!token.lstrip && !token.single_word && !is_looked_at).then_some(found.start())
        });
        let pieces =
            cuts.chain([text.len()]).scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end]));
        pieces.filter(|piece| !piece.is_empty())
    }

    pub(crate) fn encode(&self, piece: &str) -> Result<Arc<[u32]>, Shortfall> {
        check_length(piece)?;
        if let Some(ids) = self.cache.get(piece) {
            return Ok(ids);
        }
        let ids =
            Arc::<[u32]>::from(self.encoder.encode(piece).map_err(|error| Reason::Unsupported.with(error))?);
        self.cache.insert(piece.into(), ids.clone());
        Ok(ids)
    }

    /// Whatever special tokens it spells stay text.
    pub(crate) fn encode_ordinary(&self, piece: &str) -> Result<Arc<[u32]>, Shortfall> {
        if !self.finder.is_match(piece) {
            return self.encode(piece);
        }
        check_length(piece)?;
        Ok(self.encoder.encode_ordinary(piece).map_err(|error| Reason::Unsupported.with(error))?.into())
    }

    pub(crate) fn decode(&self, ids: &[u32], skips_special: bool) -> Option<String> {
        self.encoder.decode(ids, skips_special)
    }
}

fn check_length(piece: &str) -> Result<(), Shortfall> {
    if piece.len() > MAX_PIECE_BYTES {
        return Err(
            Reason::TooLong.with(format!("one message or text is longer than {MAX_PIECE_BYTES} bytes"))
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// White space and a text's start matter to it, as they do to SentencePiece models.
    fn with_added(flags: &[[bool; 4]]) -> tokenizers::Tokenizer {
        let vocab: serde_json::Value = "?▁ab<>\n".chars().map(String::from).zip(0..).collect();
        let file = json!({
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "model": {"type": "BPE", "unk_token": "?", "vocab": vocab, "merges": []},
        });
        let mut tokenizer: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        for (content, &[lstrip, rstrip, single_word, normalized]) in
            ["<a>", "<a>b", "ab", "\n\n", "><"].iter().zip(flags)
        {
            // `tokenizers` panics if two tokens strip the same white space.
            let lstrip = lstrip && !content.trim().is_empty();
            let token = AddedToken {
                content: content.to_string(),
                lstrip,
                rstrip,
                single_word,
                normalized,
                special: true,
            };
            tokenizer.add_special_tokens([token]).unwrap();
        }
        tokenizer
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_pieces_give_the_ids_of_the_whole(
            flags in prop::collection::vec(prop::array::uniform4(prop::bool::weighted(0.25)), 5),
            text in "(<a>|ab|\n\n|[ab<> \n]){0,16}",
        ) {
            let tokenizer = Tokenizer::new(with_added(&flags)).unwrap();
            let ids: Vec<_> = tokenizer.pieces(&text).flat_map(|piece| tokenizer.encode(piece).unwrap().to_vec()).collect();
            let whole = with_added(&flags).encode(&*text, false).unwrap();
            prop_assert_eq!(ids, whole.get_ids());
        }
    }

    #[test]
    fn a_text_is_cut_before_each_plain_added_token() {
        let tokenizer = Tokenizer::new(with_added(&[[false; 4]])).unwrap();
        assert_eq!(tokenizer.pieces("b<a>a <a>").collect::<Vec<_>>(), ["b", "<a>a ", "<a>"]);
    }
}
