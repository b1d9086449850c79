//! The simulated model's tokenizer: each byte is a token, and there are two special ones.

use serde_json::{Value, json};
use tempfile::TempDir;

const START: u32 = 256;
const END: u32 = 257;
const TEMPLATE: &str =
    "{% for m in messages %}<|s|>{{ m.role }}\n{{ m.content }}<|e|>{% endfor %}<|s|>assistant{{ '\\n' }}";

pub(crate) fn ids_of(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub(crate) fn prompt_of(request: &Value) -> Vec<u32> {
    let given = [
        &request["kv_transfer_params"]["prompt_token_ids"],
        &request["prompt_token_ids"],
        &request["prompt"],
    ];
    match given.into_iter().find(|it| !it.is_null()) {
        Some(Value::String(text)) => ids_of(text),
        Some(ids) => serde_json::from_value(ids.clone()).unwrap(),
        None => {
            let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
            let message = |it: &Value| {
                [vec![START], ids_of(&format!("{}\n{}", text(&it["role"]), text(&it["content"]))), vec![END]]
                    .concat()
            };
            request["messages"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(message)
                .chain([START])
                .chain(ids_of("assistant\n"))
                .collect()
        }
    }
}

pub(crate) fn special(id: u32, content: &str) -> Value {
    json!({
        "id": id, "content": content, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

pub(crate) fn folder() -> TempDir {
    folder_with(TEMPLATE)
}

pub(crate) fn folder_with(template: &str) -> TempDir {
    // Byte-level vocabularies name an unprintable byte by the next character from U+0100.
    let mut stand_ins = '\u{100}'..;
    let name = |byte: u8| {
        if matches!(byte, 33..=126 | 161..=172 | 174..) { byte.into() } else { stand_ins.next().unwrap() }
    };
    let vocab: Value = (0..=255).map(name).map(String::from).zip(0..).collect();
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let tokenizer = json!({
        "added_tokens": [special(START, "<|s|>"), special(END, "<|e|>")], "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::write(
        folder.path().join("tokenizer_config.json"),
        json!({"chat_template": template}).to_string(),
    )
    .unwrap();
    folder
}
