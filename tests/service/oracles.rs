//! Our token ids beside those of `transformers` and of a real vLLM, and the proxy before the official client.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use kvatlas_prompt::{Dialect, Model, Request, Shortfall};
use kvatlas_wire::{Continuation, Members, Route};
use serde_json::{Value, json};

use crate::FIXTURES;
use crate::llm::{Mishap, REPLY, tokenizer};
use crate::process::{Kvatlas, command};
use crate::proxied::{Heard, Proxied, with};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        assert!(Command::new("make").args(["-sC", ROOT, "tokenizers"]).status().unwrap().success())
    });
}

fn tokenizer_of(name: &str) -> String {
    install();
    format!("{ROOT}/target/tokenizers/{name}")
}

/// A service with these models' tokenizers, on the day of the samples.
fn tokenizing<'a>(models: impl IntoIterator<Item = &'a str>, date: &str) -> Kvatlas {
    let mut serve = command(&["serve", "--listen=127.0.0.1:0"]);
    serve.args(models.into_iter().map(|name| format!("--tokenizer={name}={}", tokenizer_of(name))));
    Kvatlas::spawn(serve.env("VLLM_SYSTEM_START_DATE", date))
}

fn python(script: &str, arguments: &[&str]) -> Vec<Value> {
    install();
    let mut command = Command::new(format!("{ROOT}/target/python/bin/python"));
    let output = command
        .arg(format!("{ROOT}/tests/python/{script}"))
        .args(arguments)
        .env("NO_PROXY", "127.0.0.1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn ids(model: &Model, request: &Value, dialect: Dialect) -> Result<Vec<u32>, Shortfall> {
    let route = if request["messages"].is_null() { Route::Completions } else { Route::Chat };
    let mut all = Vec::new();
    model.tokenize(
        &Request { route, members: Members::parse(request.to_string()).unwrap(), dialect },
        |ids| {
            all.extend(ids);
            ControlFlow::Continue(())
        },
    )?;
    Ok(all)
}

fn text(template: &str, request: &Value, dialect: Dialect) -> Result<String, Shortfall> {
    let folder = tokenizer::folder_with(template);
    std::fs::write(
        folder.path().join("special_tokens_map.json"),
        r#"{"bos_token":"<B>","eos_token":{"content":"<E>"}}"#,
    )
    .unwrap();
    let model = Model::load(folder.path().to_str().unwrap()).unwrap();
    Ok(model.decode(&ids(&model, request, dialect)?, false).unwrap())
}

/// In the form of Llama 2's files, with little more than bytes.
fn llama_folder(legacy: bool) -> tempfile::TempDir {
    let (specials, folder) = (["<unk>", "<s>", "</s>"], tempfile::tempdir().unwrap());
    let words = specials.into_iter().chain(["▁", "H", "▁H"]).map(String::from);
    let vocab: Value = words.chain((0..256).map(|byte| format!("<0x{byte:02X}>"))).zip(0..).collect();
    let added: Vec<_> = (0..).zip(specials).map(|(id, content)| tokenizer::special(id, content)).collect();
    let normalizers = json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let model =
        json!({"type": "BPE", "byte_fallback": true, "fuse_unk": true, "vocab": vocab, "merges": ["▁ H"]});
    for (name, content) in [
        (
            "tokenizer",
            json!({"added_tokens": added, "normalizer": {"type": "Sequence", "normalizers": normalizers}, "model": model}),
        ),
        ("tokenizer_config", json!({"tokenizer_class": "LlamaTokenizer", "legacy": legacy})),
        ("config", json!({"model_type": "llama"})),
    ] {
        std::fs::write(folder.path().join(format!("{name}.json")), content.to_string()).unwrap();
    }
    folder
}

fn sample(name: &str) -> Value {
    serde_json::from_slice(
        &std::fs::read(format!("{FIXTURES}/samples/vllm-0.32.0-server/{name}.json")).unwrap(),
    )
    .unwrap()
}

#[test]
fn byte_level_sentencepiece_and_wordpiece_tokenizers_agree_with_transformers() {
    let folders = [false, true].map(llama_folder);
    let [new, legacy] = folders.each_ref().map(|it| it.path().to_str().unwrap());
    let sources = [new, legacy, SMOL, "FacebookAI/roberta-base", "google-bert/bert-base-uncased"];
    let models = HashMap::from(sources.map(|source| (source, Model::load(source).unwrap())));
    let cases = python("oracle.py", &[&["tokenizers"], &sources[..]].concat());
    assert_eq!(cases.len(), 754);
    for case in cases {
        let ours = ids(&models[case["source"].as_str().unwrap()], &case["request"], Dialect::Vllm);
        assert_eq!(json!(ours.unwrap()), case["ids"], "{case}");
    }
}

#[test]
fn published_templates_render_as_in_transformers_and_take_the_content_that_vllm_gives_them() {
    let (cases, formats) = (python("oracle.py", &["templates"]), sample("content-formats"));
    assert!(
        cases.len() > 700
            && cases.iter().filter(|it| it["text"].as_str().unwrap().contains("Tell it")).count() > 100
    );
    let mut wrong = Vec::new();
    for case in &cases {
        let path = Path::new(case["source"].as_str().unwrap());
        let (name, template) =
            (path.file_stem().unwrap().to_str().unwrap(), std::fs::read_to_string(path).unwrap());
        // This dialect leaves such plain requests as they are.
        match text(&template, &case["request"], Dialect::Sglang) {
            Ok(ours) if ours == case["text"] => {}
            Ok(ours) => {
                let pairs =
                    ours.chars().zip(case["text"].as_str().unwrap().chars()).skip_while(|(a, b)| a == b);
                wrong.push(format!("{name}: {:?}", pairs.take(40).unzip::<_, _, String, String>()));
            }
            Err(shortfall) => wrong.push(format!("{name}: {}", shortfall.message)),
        }
        let probe = format!("{{{{ messages[0].content is string }}}}{{% if false %}}{template}{{% endif %}}");
        let is_string = text(&probe, &json!({"messages": [{"role": "user", "content": "x"}]}), Dialect::Vllm);
        if is_string != Ok(if formats[name] == "string" { "True" } else { "False" }.into()) {
            wrong.push(format!("{name}: vLLM takes it as {}, but {is_string:?}", formats[name]));
        }
    }
    wrong.dedup();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_real_vllms_ids_are_ours() {
    let (model, mut checked) = (Model::load(SMOL).unwrap(), 0);
    for (name, pointer) in [("chat-token-ids", "/prompt_token_ids"), ("tokenize", "/response/tokens")] {
        for case in sample(name).as_array().unwrap() {
            assert_eq!(
                &json!(ids(&model, &case["request"], Dialect::Vllm).unwrap()),
                case.pointer(pointer).unwrap(),
                "{case}"
            );
            checked += 1;
        }
    }
    for case in sample("conversations").as_array().unwrap() {
        let theirs: Vec<u32> = serde_json::from_value(case["prompt_token_ids"].clone()).unwrap();
        let ours = text(case["chat_template"].as_str().unwrap(), &case["request"], Dialect::Vllm).unwrap();
        assert_eq!(ours.replace("<B>", "<|im_start|>"), model.decode(&theirs, false).unwrap());
        checked += 1;
    }
    assert_eq!(checked, 72);
}

#[test]
fn each_familys_chats_responses_and_messages_get_a_real_vllms_ids() {
    let samples = sample("families");
    let families = samples["families"].as_object().unwrap();
    let service = tokenizing(families.keys().map(String::as_str), samples["date"].as_str().unwrap());
    let (mut wrong, mut checked) = (Vec::new(), 0);
    for (model, family) in families {
        for (name, ids) in family["ids"].as_object().unwrap() {
            let request = &samples["requests"][name];
            let body = with(request["body"].clone(), json!({"model": model, "route": request["route"]}));
            let answer = service.call("POST", "/v1/tokenize", body).1;
            wrong.extend(
                (answer["token_ids"] != *ids).then(|| format!("{model}/{name}: {}", answer["fallback"])),
            );
            checked += 1;
        }
    }
    assert!(wrong.is_empty() && checked > 250, "{wrong:#?}");
}

#[test]
fn random_text_gets_the_ids_of_the_reference_libraries_on_large_vocabularies() {
    for name in ["qwen-vocabulary", "llama3-vocabulary", "gpt-oss", "kimi", "smollm2"] {
        let folder = tokenizer_of(name);
        let (model, cases) = (Model::load(&folder).unwrap(), python("makers.py", &["texts", &folder]));
        assert_eq!(cases.len(), 1003);
        for case in cases {
            assert!(
                json!(ids(&model, &case["request"], Dialect::Vllm).unwrap()) == case["ids"],
                "{name}: {case}"
            );
        }
    }
}

#[test]
fn random_tools_are_declared_as_by_the_harmony_library() {
    let (service, cases) =
        (tokenizing(["gpt-oss"], "2030-01-02"), python("makers.py", &["harmony", "2030-01-02"]));
    assert_eq!(cases.len(), 500);
    for mut case in cases {
        let request = with(case["request"].take(), json!({"model": "gpt-oss"}));
        let answer = service.call("POST", "/v1/tokenize", &request).1;
        assert!(answer == json!({"token_ids": case["ids"], "source": "harmony"}), "{request}");
    }
}

#[test]
fn kimis_tools_have_their_keys_sorted() {
    let model = Model::load(&tokenizer_of("kimi")).unwrap();
    let function = json!({"name": "f", "parameters": {"z": 1, "a": 2}});
    let request =
        json!({"messages": [{"role": "user"}], "tools": [{"type": "function", "function": function}]});
    assert_eq!(
        model.decode(&ids(&model, &request, Dialect::Vllm).unwrap(), false).unwrap(),
        r#"[{"function": {"description": null, "name": "f", "parameters": {"a": 2, "z": 1}}, "type": "function"}]"#
    );
}

#[test]
fn the_openai_client_gets_whole_answers_or_an_error() {
    let fleet = Proxied::start(2, &["--resume=tokens"]);
    fleet.plan(&[
        Mishap::Cut(4),
        Mishap::Cut(7),
        Mishap::Cut(99),
        Mishap::CutInside(6),
        Mishap::Cut(99),
        Mishap::Status(503),
    ]);
    assert_eq!(
        python("client.py", &[&fleet.url]),
        [json!(["error: worker_failed", REPLY, REPLY, REPLY, REPLY, "m"])]
    );
}

#[test]
fn a_real_vllms_streams_pass_whole_and_can_be_continued_from_their_ids() {
    for (name, endpoint, prompt_tokens) in [("chat", Route::Chat, 39), ("completion", Route::Completions, 4)]
    {
        let stream =
            std::fs::read_to_string(format!("{FIXTURES}/samples/vllm-0.32.0-server/stream-{name}.sse"))
                .unwrap();
        let request = r#"{"messages":[],"prompt":"","stream":true,"return_token_ids":true,"stream_options":{"include_usage":true}}"#;
        let (mut continuation, mut out) =
            (Continuation::new(endpoint, &Members::parse(request).unwrap(), true).unwrap(), Vec::new());
        for event in stream.split_inclusive("\n\n") {
            continuation.take(event.as_bytes(), &mut out).unwrap();
        }
        let (ours, theirs) = (Heard::of(str::from_utf8(&out).unwrap()), Heard::of(&stream));
        assert_eq!(
            (ours.text, ours.token_ids, ours.endings),
            (theirs.text, theirs.token_ids, theirs.endings)
        );
        assert_eq!(continuation.longer_prompt().unwrap().len(), prompt_tokens + 4);
    }
}
