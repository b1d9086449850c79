//! Prefill and decode workers behind the proxy.

use serde_json::{Value, json};

use crate::configuration::refusal;
use crate::eventually;
use crate::llm::{AUTH_KEY, Kind, Llm, Make, Mishap, REPLY};
use crate::proxied::{Heard, Proxied, chat};
use crate::stub::{Call, Request, Stub};
use crate::verification::report;

const GENERATION_FIRST: &str = "--trtllm-schedule=generation-first";
const FLOWS: [(Make, &[&str]); 5] = [
    (Make::Vllm, &["--resume=tokens"]),
    (Make::Sglang, &["--resume=tokens"]),
    (Make::CppTrtllm, &["--resume=tokens"]),
    (Make::PythonTrtllm, &[]),
    (Make::PythonTrtllm, &[GENERATION_FIRST]),
];

/// A name is a role's first letter, a version, and anything.
fn join(fleet: &mut Proxied, make: Make, name: &'static str) {
    let role = if name.starts_with('p') { "prefill" } else { "decode" };
    let kind = Kind { make, role, version: &name[1..2], adapter: None };
    fleet.add(
        Llm::of_kind(name, kind, &fleet.script),
        if make == Make::Sglang { json!({}) } else { json!({"role": kind.role}) },
    );
}

pub(crate) fn split(make: Make, names: &[&'static str], flags: &[&str]) -> Proxied {
    let mut fleet = Proxied::start(0, &[&["--trtllm-auth-key", AUTH_KEY], flags].concat());
    names.iter().for_each(|name| join(&mut fleet, make, name));
    fleet
}

fn opening(topic: usize) -> Vec<Value> {
    vec![json!({"role": "user", "content": format!("{topic} tell me ").repeat(9)})]
}

/// Returns the prefill and the decode worker.
#[track_caller]
fn take_turn(fleet: &Proxied, messages: &mut Vec<Value>, stream: bool) -> [String; 2] {
    let response = fleet.post(&chat(json!({"messages": messages, "stream": stream}))).send().unwrap();
    let header = |name| response.headers().get(name).map_or("", |it| it.to_str().unwrap()).to_owned();
    let (workers, body) =
        (["x-kvatlas-prefill-worker", "x-kvatlas-worker"].map(header), response.text().unwrap());
    assert!(!body.contains("_params") && !body.contains("token_ids\":["), "{body}");
    assert!(if stream { Heard::of(&body).text == REPLY } else { body.contains(REPLY) }, "{body}");
    messages.extend([
        json!({"role": "assistant", "content": REPLY}),
        json!({"role": "user", "content": "and more, ".repeat(9)}),
    ]);
    workers
}

#[track_caller]
fn expect_no_broken_rule(fleet: &Proxied) {
    fleet.expect_nothing_open();
    assert_eq!(*fleet.script.broken_rules.lock().unwrap(), [""; 0]);
}

#[test]
fn chats_go_on_through_a_rolling_upgrade_in_every_flow() {
    for (make, flags) in FLOWS {
        let (mut fleet, mut chats) =
            (split(make, &["p1", "p1x", "d1", "d1x"], flags), (0..6).map(opening).collect::<Vec<_>>());
        let mut versions = std::collections::BTreeSet::new();
        for (step, (leaves, joins)) in
            [("", ""), ("p1", "p2"), ("d1", "d2"), ("p1x", "p2x"), ("d1x", "d2x")].into_iter().enumerate()
        {
            if let Some(old) = fleet.servers.iter().find(|it| it.name == leaves) {
                old.kill();
                join(&mut fleet, make, joins);
            }
            for (number, messages) in chats.iter_mut().enumerate() {
                let [prefill, decode] = take_turn(&fleet, messages, (step + number) % 2 == 0);
                assert_eq!(prefill[1..2], decode[1..2], "{make:?}");
                versions.insert(decode[1..2].to_owned());
            }
        }
        assert_eq!(versions.len(), 2);
        expect_no_broken_rule(&fleet);
    }
}

#[test]
fn with_no_compatible_pair_each_difference_is_named_unless_the_check_is_off() {
    let mut fleet = split(Make::CppTrtllm, &["p1"], &[]);
    let route = |fleet: &Proxied| fleet.service.call("POST", "/v1/route", chat(json!({})));
    assert!(route(&fleet).1["error"]["message"].as_str().unwrap().contains("no decode worker"));
    let misspelt = fleet.service.call("POST", "/v1/route", chat(json!({"workers": ["p2"]}))).1;
    assert_eq!(misspelt["error"]["code"], "unknown_worker");
    join(&mut fleet, Make::PythonTrtllm, "d2");
    let (status, answer) = route(&fleet);
    let words = r#"version is "1" for prefill and "2" for decode, transceiver_runtime is "CPP" for prefill and "PYTHON" for decode"#;
    assert!(status == 503 && answer["error"]["message"].as_str().unwrap().contains(words), "{answer}");
    assert!(
        fleet.post(&chat(json!({}))).send().unwrap().text().unwrap().contains("no_compatible_pair")
            && fleet.seen().is_empty()
    );
    assert_eq!(
        fleet.row("p1")["transceiver"],
        json!({"runtime": "CPP", "rule": "observed", "problem": null})
    );
    let diagnosis = report(&["doctor", &fleet.service.url]).1;
    assert_eq!(
        (&diagnosis["findings"][0]["code"], &diagnosis["groups"][0]["factors"]["dtype"]),
        (&json!("no_partner"), &Value::Null)
    );

    let fleet = split(Make::Vllm, &["p1", "d2"], &["--enforce-handshake-compat=false"]);
    assert_eq!(route(&fleet).1["prefill"]["worker"], "p1");
    assert!(!fleet.post(&chat(json!({}))).send().unwrap().status().is_success());
}

#[test]
fn declared_factors_count_and_an_unknown_one_is_no_mismatch() {
    let fleet = Proxied::start(0, &[]);
    let register = |name, role, more| {
        fleet.service.register(
            name,
            crate::proxied::with(json!({"model": "m", "events": "ipc:///none", "role": role}), more),
        );
    };
    let route = || fleet.service.call("POST", "/v1/route", json!({"model": "m", "token_ids": [1]})).1;
    register(
        "p",
        "prefill",
        json!({"compat": {"dtype": "bfloat16"}, "transceiver": {"backend": "UCX", "transceiver_runtime": "PYTHON"}}),
    );
    register("d", "decode", json!({}));
    let answer = route();
    assert!(
        answer["worker"] == "d"
            && answer["prefill"]["worker"] == "p"
            && answer["lease"] != answer["prefill"]["lease"],
        "{answer}"
    );
    assert!(report(&["doctor", &fleet.service.url]).1["findings"].to_string().contains("backend: NIXL"));
    register("d", "decode", json!({"compat": {"dtype": "float16"}}));
    assert_eq!(route()["error"]["code"], "no_compatible_pair");
    assert_eq!(
        fleet.service.call("PUT", "/v1/workers/d", json!({"url": fleet.url, "compat": {"tp_size": "2"}})).0,
        400
    );
}

#[test]
fn a_decode_worker_that_holds_nearly_all_needs_no_prefill_where_its_engine_allows_that() {
    for (make, again) in [(Make::Vllm, ""), (Make::CppTrtllm, ""), (Make::Sglang, "p1")] {
        let fleet = split(make, &["p1", "d1", "d1x"], &[]);
        let long = || vec![json!({"role": "user", "content": "long ".repeat(99)})];
        let [prefill, holder] = take_turn(&fleet, &mut long(), false);
        fleet.await_events();
        let [second_prefill, decode] = take_turn(&fleet, &mut long(), false);
        assert!(
            prefill == "p1" && second_prefill == again && (decode == holder || make == Make::Sglang),
            "{make:?}"
        );
        expect_no_broken_rule(&fleet);
    }
}

#[test]
fn a_failed_leg_cancels_the_other_and_the_next_attempt_prefills_afresh() {
    for (make, flags) in FLOWS {
        let (fleet, stream) = (split(make, &["p1", "p1x", "d1", "d1x"], flags), |topic| {
            chat(json!({"messages": opening(topic), "stream": true}))
        });
        fleet.script.prefill_mishaps.lock().unwrap().push_back(Mishap::Status(500));
        assert_eq!(fleet.stream(&stream(0), &[]).text, REPLY, "{make:?}");
        assert_eq!(fleet.stream(&stream(1), &[Mishap::Status(500)]).text, REPLY, "{make:?}");
        let cut = fleet.stream(&stream(2), &[Mishap::Cut(7)]);
        if make == Make::Vllm {
            assert_eq!((&*cut.text, fleet.seen().len()), (REPLY, 4));
        } else {
            cut.expect_error("broken");
        }
        fleet.script.prefill_mishaps.lock().unwrap().push_back(Mishap::Status(400));
        assert_eq!(fleet.post(&stream(3)).send().unwrap().status(), 400);
        expect_no_broken_rule(&fleet);
    }
}

#[test]
fn an_answer_that_ends_in_the_context_leg_reaches_a_streaming_client_whole() {
    let fleet = split(Make::CppTrtllm, &["p1", "d1"], &[]);
    let heard = fleet.stream(
        &chat(json!({"stream": true, "stop": ["ne"], "stream_options": {"include_usage": true}})),
        &[],
    );
    assert_eq!((&*heard.text, heard.endings.len(), heard.prompts.len(), fleet.seen().len()), ("o", 3, 0, 1));
}

/// The first prompt's length, and the prefill worker's own hit in the second turn.
fn second_hit(fleet: &Proxied, first: &Value, result: Option<&str>) -> (usize, usize) {
    fleet.post(first).send().unwrap().text().unwrap();
    result.inspect(|result| fleet.expect_metric(&format!("warmings_total{{result=\"{result}\"}} 1")));
    fleet.await_events();
    let (mut second, more) = (first.clone(), format!("{}\n", "and more, ".repeat(9)));
    match (&first["prompt"], second["messages"].as_array_mut()) {
        (_, Some(messages)) => messages.extend([
            json!({"role": "assistant", "content": REPLY}),
            json!({"role": "user", "content": more}),
        ]),
        (Value::String(text), _) => {
            second = crate::proxied::with(first.clone(), json!({"prompt": format!("{text}{REPLY}{more}")}))
        }
        (ids, _) => {
            let ids = [
                serde_json::from_value(ids.clone()).unwrap(),
                crate::llm::tokenizer::ids_of(&format!("{REPLY}{more}")),
            ]
            .concat();
            second = crate::proxied::with(first.clone(), json!({"prompt": ids}));
        }
    }
    let hits = || fleet.script.prefill_hits.lock().unwrap().clone();
    let before = hits().len();
    assert!(fleet.post(&second).send().unwrap().text().unwrap().contains("finish_reason"));
    expect_no_broken_rule(fleet);
    (hits()[0].0, hits()[before].1)
}

fn first_turns() -> Vec<Value> {
    let text = "tell me ".repeat(9) + "\n";
    let completion = |prompt: Value| json!({"model": "m", "prompt": prompt, "max_tokens": 99});
    let forms = [
        chat(json!({"messages": opening(0)})),
        completion(json!(crate::llm::tokenizer::ids_of(&text))),
        completion(text.into()),
    ];
    forms
        .iter()
        .flat_map(|form| {
            [false, true].map(|stream| crate::proxied::with(form.clone(), json!({"stream": stream})))
        })
        .collect()
}

#[test]
fn with_warming_the_next_turn_hits_whole_blocks_of_the_reply_and_without_it_none() {
    let by_transfer = &["--warm-prefill", "--warm-by=transfer"][..];
    for (make, flags, result) in [
        (Make::Vllm, &["--warm-prefill=false"][..], None),
        (Make::Vllm, &["--warm-prefill"], Some("warmed")),
        (Make::Sglang, &["--warm-prefill"], Some("warmed")),
        (Make::PythonTrtllm, &["--warm-prefill", GENERATION_FIRST], Some("warmed")),
        (Make::BidirectionalVllm, by_transfer, Some("kept")),
        (Make::BidirectionalVllm, &["--warm-prefill", "--warm-by=transfer", "--resume=tokens"], Some("kept")),
        (Make::PatchedTrtllm, by_transfer, Some("warmed")),
    ] {
        for first in first_turns() {
            let (prompt, hit) = second_hit(&split(make, &["p1", "p1x", "d1"], flags), &first, result);
            assert!(
                if result.is_some() { hit >= prompt + 16 } else { (1..=prompt).contains(&hit) },
                "{make:?} {flags:?} {first}: {hit}"
            );
        }
    }
    for make in [Make::Vllm, Make::CppTrtllm, Make::PythonTrtllm] {
        let (prompt, hit) =
            second_hit(&split(make, &["p1", "d1"], by_transfer), &first_turns()[0], Some("unsupported"));
        assert!(hit <= prompt);
    }
}

#[test]
fn a_prompt_of_ids_is_warmed_with_the_replys_own_ids() {
    let fleet = Proxied::start(0, &["--warm-prefill"]);
    let [prefill, _decode] = ["prefill", "decode"].map(|role| {
        let script = |call: &mut Call| {
            // Its text would be tokenized as 97.
            let choice = json!({"text": "a", "prompt_token_ids": [1, 2], "token_ids": [300]});
            if call.request.is_post() {
                call.reply(200, json!({"choices": [choice], "kv_transfer_params": {"remote_host": "h"}}))
            }
        };
        fleet.enlist_with(Stub::start(role, script), json!({"role": role}))
    });
    let answer = fleet.ask("/v1/completions", &json!({"model": "m", "prompt": [1, 2]})).1;
    assert!(!answer.contains("token_ids"), "{answer}");
    fleet.expect_metric("warmings_total{result=\"warmed\"} 1");
    assert_eq!(prefill.take_calls()[1].json()["prompt"], json!([1, 2, 300]));
}

#[test]
fn a_held_reply_is_fetched_only_for_a_prompt_that_extends_it_and_from_a_worker_that_is_still_there() {
    let mut fleet = split(Make::BidirectionalVllm, &["p1", "d1"], &["--warm-prefill", "--warm-by=transfer"]);
    let mut messages = opening(0);
    take_turn(&fleet, &mut messages, true);
    let mut edited = messages.clone();
    edited[1]["content"] = REPLY.replace("two", "six").into();
    take_turn(&fleet, &mut edited, false);
    fleet.service.call("DELETE", "/v1/workers/d1", "");
    join(&mut fleet, Make::BidirectionalVllm, "d1");
    take_turn(&fleet, &mut messages, false);
    assert!(!fleet.service.metrics().contains("result=\"warmed\""));
    take_turn(&fleet, &mut messages, false);
    fleet.expect_metric("warmings_total{result=\"warmed\"} 1");
    expect_no_broken_rule(&fleet);
}

#[test]
fn a_fetch_that_fails_costs_the_client_nothing() {
    let fleet = split(
        Make::BidirectionalVllm,
        &["p1", "d1"],
        &["--warm-prefill", "--warm-by=transfer", "--resume=off"],
    );
    let mut messages = opening(0);
    take_turn(&fleet, &mut messages, false);
    fleet.script.prefill_mishaps.lock().unwrap().push_back(Mishap::Status(500));
    take_turn(&fleet, &mut messages, false);
    fleet.expect_metric("warmings_total{result=\"failed\"} 1");
}

#[test]
fn several_choices_get_no_hand_off_and_each_runtime_gets_an_order_that_it_has() {
    let fleet = split(Make::Vllm, &["p1", "d1"], &[]);
    assert!(
        fleet.post(&chat(json!({"n": 2}))).send().unwrap().status().is_success() && fleet.seen().len() == 1
    );
    let fleet = split(Make::CppTrtllm, &["p1", "d1"], &[GENERATION_FIRST]);
    take_turn(&fleet, &mut opening(0), true);
    expect_no_broken_rule(&fleet);
}

#[test]
fn warming_waits_for_real_prefills_fails_no_request_and_ends_at_shutdown() {
    let mut fleet = split(Make::PatchedTrtllm, &["p1", "d1"], &["--warm-prefill", "--warm-by=transfer"]);
    let occupy = |fleet: &Proxied| {
        fleet.service.call("POST", "/v1/route", chat(json!({}))).1["prefill"]["lease"].take()
    };
    let lease = occupy(&fleet);
    take_turn(&fleet, &mut opening(0), false);
    std::thread::sleep(std::time::Duration::from_millis(400));
    assert_eq!(fleet.seen().len(), 2);

    let asked = || {
        fleet.script.asked.lock().unwrap().iter().filter(|it| *it == "d1 /v1/data_transceiver_state").count()
    };
    assert_eq!(asked(), 1);
    fleet.script.prefill_mishaps.lock().unwrap().push_back(Mishap::Status(500));
    fleet.service.call("DELETE", &format!("/v1/leases/{}", lease.as_str().unwrap()), "");
    fleet.expect_metric("warmings_total{result=\"failed\"} 1");
    eventually(asked, 2);

    occupy(&fleet);
    take_turn(&fleet, &mut opening(1), false);
    let shown = fleet.service.call("GET", "/v1/workers", "").1.to_string();
    assert_eq!(fleet.service.terminate(), Some(0));
    assert!(
        !(shown + &fleet.service.log()).contains("c3RhdGU")
            && !fleet.script.asked.lock().unwrap().iter().any(|it| it.ends_with("/metrics"))
    );
}

#[test]
fn warming_that_would_do_nothing_is_refused_at_the_start() {
    let (proxy, file) = ("--proxy-listen=127.0.0.1:0", tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "[[workers]]\nname='w'\nmodel='m'\nurl='http://127.0.0.1:1'\nrole='both'").unwrap();
    for (flags, words) in [
        (&["--warm-prefill"][..], "--proxy-listen"),
        (&[proxy, "--warm-prefill", "--config", file.path().to_str().unwrap()], "roles"),
        (&[proxy, "--warm-prefill", "--policy=round-robin"], "--policy default"),
        (&[proxy, "--warm-prefill=false", "--warm-by=transfer"], "needs --warm-prefill"),
        (&[proxy, "--warm-prefill", "--warm-by=transfer", GENERATION_FIRST], "--warm-by request"),
    ] {
        let errors = refusal(flags, &[("KVATLAS_LISTEN", "127.0.0.1:0")]);
        assert!(errors.contains(words), "{errors}");
    }
}

#[test]
fn messages_and_responses_are_handed_off_and_a_stored_response_is_not() {
    let fleet = Proxied::start(0, &[]);
    let handle = json!({"kv_transfer_params": {"remote_host": "h"}});
    let stub = |role| {
        let handle = handle.clone();
        let script = move |call: &mut Call| match call.request.json()["stream"].as_bool() {
            Some(true) => {
                call.stream(&format!("event: e\ndata: {}\n\ndata: [DONE]\n\n", json!({"response": handle})))
            }
            _ if call.request.is_post() => call.reply(200, &handle),
            _ => {}
        };
        fleet.enlist_with(Stub::start(role, script), json!({"role": role}))
    };
    let [prefill, decode] = ["prefill", "decode"].map(stub);
    for (path, limit) in [("/v1/messages", "max_tokens"), ("/v1/responses", "max_output_tokens")] {
        let heard = fleet.ask(path, &json!({limit: 99, "stream": true})).1;
        assert_eq!(heard, "event: e\ndata: {\"response\":{}}\n\ndata: [DONE]\n\n");
        let [first, second] = [&prefill, &decode].map(|it| it.take_calls()[0].json());
        assert_eq!(
            json!([first[limit], second[limit], second["kv_transfer_params"]["remote_host"]]),
            json!([1, 99, "h"])
        );
    }
    for (path, request) in
        [("/v1/responses", json!({"previous_response_id": "r"})), ("/v1/embeddings", json!({}))]
    {
        assert_eq!(fleet.ask(path, &request).0, 200);
        assert!(!prefill.take_calls().iter().any(Request::is_post));
    }
}

#[test]
fn an_sglang_that_switches_its_role_is_followed() {
    let fleet = Proxied::start(0, &[]);
    let in_role = |role: &'static str| {
        move |call: &mut Call| match &*call.request.path {
            "/server_info" => call.reply(200, json!({"disaggregation_mode": "prefill"})),
            "/model_info" => call.reply(200, json!({"disaggregation_mode": role})),
            _ => {}
        }
    };
    let stub = fleet.enlist(Stub::of_owner("a", "sglang", in_role("prefill")));
    assert_eq!(fleet.row("a")["role"], "prefill");
    stub.follow(in_role("decode"));
    eventually(|| fleet.row("a")["role"].take(), "decode");
}
