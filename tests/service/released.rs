//! What programs and files rely on. A name may join a list here, but never leave it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::FIXTURES;
use crate::engine::prompt;
use crate::process::{Kvatlas, command};

fn help(arguments: &[&str]) -> String {
    String::from_utf8(command(arguments).arg("-h").output().unwrap().stdout).unwrap()
}

#[track_caller]
fn assert_listed(list: &str, served: impl IntoIterator<Item = String>) {
    let text = std::fs::read_to_string(format!("{FIXTURES}/interfaces/{list}")).unwrap();
    let (listed, served) = (text.lines().map(String::from).collect(), BTreeSet::from_iter(served));
    let lines = |of: &BTreeSet<String>, without| Vec::from_iter(of.difference(without).cloned()).join("\n");
    assert!(served.is_superset(&listed), "these must keep working:\n{}", lines(&listed, &served));
    assert!(served == listed, "add these to fixtures/interfaces/{list}:\n{}", lines(&served, &listed));
}

#[test]
fn every_command_keeps_its_flags() {
    let (overview, mut flags) = (help(&[]), Vec::new());
    let rows = overview.lines().skip_while(|&line| line != "Commands:").take_while(|line| !line.is_empty());
    let names = rows.filter_map(|row| row.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|&name| !name.is_empty() && name != "help") {
        // The help of a flag is indented further.
        for line in
            help(&[name]).lines().filter(|line| line.starts_with("      --") || line.starts_with("  -"))
        {
            flags.push(format!(
                "{name} {}",
                line.split([' ', '[']).find(|word| word.starts_with("--")).unwrap()
            ));
        }
    }
    assert_listed("flags.txt", flags);
}

fn collect_fields(owner: &str, schema: &Value, into: &mut Vec<String>) {
    let fields = schema["properties"].as_object().into_iter().flat_map(|it| it.keys());
    into.extend(fields.map(|field| format!("{owner}.{field}")));
    for part in ["allOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten() {
        collect_fields(owner, part, into);
    }
}

#[test]
fn the_api_keeps_its_routes_and_fields() {
    let (document, mut names) = (Kvatlas::start(&[]).call("GET", "/openapi.json", "").1, Vec::new());
    for (path, methods) in document["paths"].as_object().unwrap() {
        names.extend(methods.as_object().unwrap().keys().map(|it| format!("{} {path}", it.to_uppercase())));
    }
    for (name, schema) in document["components"]["schemas"].as_object().unwrap() {
        collect_fields(name, schema, &mut names);
    }
    assert_listed("api.txt", names);
}

#[test]
fn the_metrics_keep_their_names() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 1));
    let mut engine = service.join("a");
    engine.serve(&tokens);
    service.expect(&tokens, &[("a", 16)]);
    let page = service.metrics();
    let kinds = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    // A score that came before the model was known is counted as an error.
    assert_listed("metrics.txt", kinds.filter(|it| !it.contains("api_errors")).map(String::from));
}

#[test]
fn a_configuration_file_of_the_first_release_opens() {
    let (folder, file) = (tempfile::tempdir().unwrap(), format!("{FIXTURES}/configs/v1.toml"));
    let mut service = Kvatlas::spawn(command(&["serve", "--config", &file]).current_dir(&folder));
    service.token = Some("example");
    assert_eq!(service.column("name"), json!(["127.0.0.1:1", "decode", "old", "old"]));
    assert_eq!(service.column("role"), json!(["both", "decode", "prefill", "prefill"]));
    assert!(service.metrics().contains("kvatlas_index_limit_bytes 536870912\n"));
    service.await_ready();
    assert_eq!(service.terminate(), Some(0));
    assert!(["state/snapshot.kvatlas", "fleet.kvcap"].iter().all(|it| folder.path().join(it).exists()));
}
