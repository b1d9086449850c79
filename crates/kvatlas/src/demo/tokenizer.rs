//! The simulated model's tokenizer, so that a visitor of the status page can score any text. Each byte is a token.

use std::io;

use serde_json::{Value, json};
use tempfile::TempDir;

/// Every simulated chat begins with it, and so does every chat that is scored.
pub(super) const SYSTEM_PROMPT: &str = "You are the assistant of a demo.\n";

pub(super) fn write_files() -> io::Result<TempDir> {
    // A byte-level vocabulary names the bytes that cannot be printed by the characters from U+0100 on.
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|it| matches!(it, 33..=126 | 161..=172 | 174..));
    let names = printable.into_iter().map(|it| (char::from(it), it)).chain(('\u{100}'..).zip(others));
    let vocab: Value = names.map(|(name, id)| (name.to_string(), id)).collect();
    let step =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let template = format!(
        "{SYSTEM_PROMPT}{{% for it in messages %}}{{{{ it.role }}}}: {{{{ it.content }}}}\n{{% endfor %}}"
    );
    let folder = tempfile::tempdir()?;
    for (name, content) in [
        (
            "tokenizer.json",
            json!({"added_tokens": [], "pre_tokenizer": step, "decoder": step, "model": model}),
        ),
        ("tokenizer_config.json", json!({"chat_template": template})),
    ] {
        std::fs::write(folder.path().join(name), content.to_string())?;
    }
    Ok(folder)
}
