//! Flags, variables and the file.

use std::process::Stdio;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::eventually;
use crate::process::{Kvatlas, command};

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[track_caller]
pub(crate) fn refusal(flags: &[&str], variables: &[(&str, &str)]) -> String {
    let mut child =
        command(&["serve"]).args(flags).envs(variables.to_vec()).stderr(Stdio::piped()).spawn().unwrap();
    eventually(|| child.try_wait().unwrap().is_some(), true);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_name_is_taken_in_any_letter_case() {
    let worker = "name = 'a'\nurl = 'http://127.0.0.1:1'\nengine = 'vLLM'\nrole = 'Prefill'\nhash_algorithm = 'SHA256'";
    let file = file(&format!("listen = '127.0.0.1:0'\npolicy = 'Round-Robin'\n[[workers]]\n{worker}"));
    let mut serve = command(&["serve", "--hash-backend=CPU"]);
    let service = Kvatlas::spawn(serve.env("KVATLAS_CONFIG", file.path()).env("KVATLAS_VERIFY", "OFF"));
    assert_eq!(service.column("registration")[0]["role"], "prefill");
    assert!(refusal(&["--peer=x"], &[("KVATLAS_LOG_FORMAT", "JSON")]).contains("--peer"));
}

#[test]
fn it_starts_on_a_machine_without_certificates() {
    let none = tempfile::tempdir().unwrap();
    let mut serve = command(&["serve", "--listen=127.0.0.1:0"]);
    let service = Kvatlas::spawn(serve.env("SSL_CERT_FILE", "/dev/null").env("SSL_CERT_DIR", none.path()));
    assert_eq!(service.call("GET", "/readyz", "").0, 200);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = file("listen = '127.0.0.1:0'\nmemory_limit = '1MiB'\n");
    for (flags, variable, limit) in
        [(None, None, 1), (None, Some("2MiB"), 2), (Some("--memory-limit=3MiB"), Some("2MiB"), 3)]
    {
        let mut serve = command(&["serve"]);
        serve
            .args(flags)
            .env("KVATLAS_CONFIG", file.path())
            .envs(variable.map(|it| ("KVATLAS_MEMORY_LIMIT", it)));
        assert!(
            Kvatlas::spawn(&mut serve)
                .metrics()
                .contains(&format!("kvatlas_index_limit_bytes {}\n", limit << 20))
        );
    }
}

#[test]
fn a_token_file_beats_a_token_from_below_and_a_blank_variable_is_unset() {
    let token = file("first\r\n");
    let mut serve =
        command(&["serve", "--listen=127.0.0.1:0", "--token-file", token.path().to_str().unwrap()]);
    let mut service = Kvatlas::spawn(serve.envs([("KVATLAS_TOKEN", "second"), ("KVATLAS_STATE_DIR", "")]));
    for (token, status) in [("first", 200), ("second", 401)] {
        service.token = Some(token);
        assert_eq!(service.call("GET", "/v1/workers", "").0, status);
    }
}

#[test]
fn the_manuals_example_works() {
    let example =
        include_str!("../../docs/configuration.md").split("```").nth(1).unwrap().trim_start_matches("toml");
    let file = file(
        &example
            .replace("engine-0:8000", "127.0.0.1:1")
            .replace("10.0.0.7:8000", "127.0.0.1:1")
            .replace("10.0.0.7:5", "127.0.0.1:"),
    );
    let service = Kvatlas::start(&["--config", file.path().to_str().unwrap()]);
    assert_eq!(service.column("name"), json!(["127.0.0.1:1", "old-engine", "old-engine"]));
    assert_eq!(service.column("replay"), json!([null, "tcp://127.0.0.1:657", "tcp://127.0.0.1:658"]));
}

#[test]
fn a_file_is_never_misread() {
    for (text, words) in [
        ("lisen = '127.0.0.1:0'", "no setting \"lisen\""),
        ("allow_unauthenticated = 'false'", "`allow_unauthenticated`: it must be true or false"),
        ("threads = '2'", "`threads`"),
        ("threads = 0", "`threads`"),
        ("listen = ['127.0.0.1:0']", "`listen`"),
        ("listen = 'nowhere'", "nowhere"),
        ("forget_after = 30", "`forget_after`"),
        ("memory_limit = 512", "give a unit"),
        ("\ntoken = \"secret", "line 2"),
        ("token = 'secret'\ntoken_file = 'x'", "--token-file"),
        ("[[workers]]\nurl = 'http://127.0.0.1:1'", "`name`"),
        ("[[workers]]\nname = 'a'\nevnts = 'x'", "evnts"),
        ("[[workers]]\nname = 'a'\nignore_repeated_stores = 'false'", "ignore_repeated_stores"),
        ("resume = 'never'", "off, retry, tokens"),
        ("model = 'm'\nworker = 'tcp://127.0.0.1:1'\nproxy_listen = '127.0.0.1:0'", "`url`"),
        (
            "[[workers]]\nname = 'a'\ndynamo = {instance_id = 1, dp_rank = 0, routing_group = '', block_size = 1}",
            "POST /register",
        ),
        ("worker = ['http://127.0.0.1:1', 'http://127.0.0.1:1/']", "twice"),
    ] {
        let message = refusal(&["--config", file(text).path().to_str().unwrap()], &[]);
        assert!(message.contains(words) && !message.contains("secret"), "{text}: {message}");
    }
}

#[test]
fn a_setting_that_cannot_work_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    for (flags, words) in [
        (format!("--listen={address}"), "--listen"),
        (format!("--events-listen=tcp://{address}"), "--events-listen"),
        ("--worker=tcp://127.0.0.1:1".into(), "--model"),
        ("--worker=http://me:secret@127.0.0.1:1".into(), "credentials"),
        ("--peer=http://me:secret@127.0.0.1:1".into(), "--peer"),
        ("--model=m".into(), "--worker"),
        ("--token=".into(), "token"),
        ("--token-file=/nonexistent".into(), "/nonexistent"),
        ("--config=/nonexistent".into(), "/nonexistent"),
        ("--state-dir=/dev/null/state".into(), "--state-dir"),
    ] {
        let message = refusal(&[&flags], &[]);
        assert!(message.contains(words) && !message.contains("secret"), "{flags}: {message}");
    }
}

#[test]
fn listening_beyond_loopback_needs_a_token_or_a_waiver() {
    // No machine has this address, so a start that is allowed fails only at binding.
    let outcome = |variable| refusal(&["--listen=192.0.2.1:1"], &[variable]);
    assert!(outcome(("KVATLAS_ALLOW_UNAUTHENTICATED", "false")).contains("give --token"));
    assert!(outcome(("KVATLAS_ALLOW_UNAUTHENTICATED", "maybe")).contains("maybe"));
    assert!(outcome(("KVATLAS_ALLOW_UNAUTHENTICATED", "true")).contains("cannot use --listen"));
    assert!(outcome(("KVATLAS_TOKEN", "secret")).contains("cannot use --listen"));
}

#[test]
fn a_misspelt_variable_is_pointed_out() {
    let variables = [("KVATLAS_STATEDIR", "x"), ("KVATLAS_PORT", "tcp://10.0.0.1:80")];
    let mut service = Kvatlas::spawn(command(&["serve", "--listen=127.0.0.1:0"]).envs(variables));
    assert_eq!(service.terminate(), Some(0));
    assert!(service.log().contains("KVATLAS_STATEDIR") && !service.log().contains("KVATLAS_PORT"));
}
