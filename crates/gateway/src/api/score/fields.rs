//! Which fields of a body are ours, and which are left to the engine.

use kvatlas_wire::Members;

use crate::error::{ApiError, Code};

/// Those that are read whatever the route.
const OWN: [&str; 15] = [
    "route",
    "model",
    "token_ids",
    "lora_name",
    "cache_salt",
    "extra_key",
    "prompt_logprobs",
    "mm",
    "workers",
    "limit",
    "explain",
    "wait",
    "priority",
    "tenant",
    "stream",
];
/// These are long, and only the tokenizer's threads read them.
pub(super) const LONG: [&str; 4] = ["prompt", "messages", "tools", "documents"];
const OF_CHATS: [&str; 6] = [
    "tool_choice",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
];
/// What people write for a field, although it is not spelt like it.
const SHORT_FORMS: [(&str, &str); 5] = [
    ("lora", "lora_name"),
    ("adapter", "lora_name"),
    ("salt", "cache_salt"),
    ("tokens", "token_ids"),
    ("template_kwargs", "chat_template_kwargs"),
];
/// A name of more letters may have two mistakes.
const SHORT_NAME_LETTERS: usize = 6;
const MAX_NAME_BYTES: usize = 64;

/// The body without the fields that only an engine reads. A misspelling of one of ours is an error.
pub(super) fn own(members: &Members) -> Result<Members, ApiError> {
    for (name, _) in members.entries() {
        if let Some(meant) = misspelt(name) {
            return Err(Code::InvalidRequest.with(format!("unknown field `{name}`; did you mean `{meant}`?")));
        }
    }
    let has_route = members.has("route");
    Ok(members.rewrite(|name| !(OWN.contains(&name) || (!has_route && all().any(|it| it == name))), &[]))
}

fn all() -> impl Iterator<Item = &'static str> {
    OWN.into_iter().chain(LONG).chain(OF_CHATS)
}

fn misspelt(name: &str) -> Option<&'static str> {
    if name.len() > MAX_NAME_BYTES || all().any(|it| it == name) {
        return None;
    }
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    let given = letters(name);
    let is_near = |own: &&str| {
        let own = letters(own);
        let mistakes = if own.len() > SHORT_NAME_LETTERS { 2 } else { usize::from(own.len() > 2) };
        own.len().abs_diff(given.len()) <= mistakes && strsim::osa_distance(&own, &given) <= mistakes
    };
    all().find(is_near).or_else(|| SHORT_FORMS.iter().find(|it| letters(it.0) == given).map(|it| it.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_field_of_a_real_vllm_is_taken_for_a_misspelling() {
        let fields = include_str!("../../../../../fixtures/samples/vllm-0.32.0-server/request-fields.txt");
        assert!(fields.lines().count() > 80);
        assert_eq!(Vec::from_iter(fields.lines().filter(|name| misspelt(name).is_some())), [""; 0]);
    }

    #[test]
    fn a_misspelling_is_traced_to_its_field() {
        let given = ["cacheSalt", "cahce_slat", "worker", "Limit", "lora", "mesages", "tool", "token_id"];
        let meant =
            ["cache_salt", "cache_salt", "workers", "limit", "lora_name", "messages", "tools", "token_ids"];
        assert_eq!(given.map(misspelt), meant.map(Some));
    }
}
