//! Where `transformers` 5 does not take tokenizer.json as it stands.

use serde_json::{Map, Value};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Result, Tokenizer};

type Object = Map<String, Value>;

pub(crate) fn as_transformers_does(
    tokenizer: &mut Tokenizer,
    config: &Object,
    model_type: Option<&Value>,
) -> Result<()> {
    let class =
        config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default().trim_end_matches("Fast");
    let flag = |name: &str| config.get(name).and_then(Value::as_bool);
    let falls_back_to_bytes =
        matches!(tokenizer.get_model(), tokenizers::ModelWrapper::BPE(bpe) if bpe.byte_fallback);
    // For this architecture it splits by the named class's own rules. Others keep the file's, or have the same.
    if (class == "GPT2Tokenizer" || (class == "LlamaTokenizer" && falls_back_to_bytes))
        && model_type.is_some_and(|it| it == "llama")
    {
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        let scheme = match (flag("add_prefix_space"), flag("legacy")) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        match class {
            "GPT2Tokenizer" => tokenizer.with_pre_tokenizer(Some(ByteLevel::new(
                flag("add_prefix_space") == Some(true),
                true,
                true,
            ))),
            _ => tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false))),
        };
    }
    add_missing_tokens(tokenizer, config)
}

/// Those that only the configuration lists.
fn add_missing_tokens(tokenizer: &mut Tokenizer, config: &Object) -> Result<()> {
    let known = tokenizer.get_added_tokens_decoder();
    let listed = config.get("added_tokens_decoder").and_then(Value::as_object);
    let token = |(id, token): (&String, &Value)| {
        Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?))
    };
    let mut missing: Vec<(u32, AddedToken)> = listed.into_iter().flatten().filter_map(token).collect();
    missing.retain(|(id, _)| !known.contains_key(id));
    missing.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(missing.into_iter().map(|(_, token)| token)).map(drop)
}
