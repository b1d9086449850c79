//! Requests with a cache of their own, or none.

use serde_json::{Value, json};

use crate::engine::prompt;
use crate::llm::{Kind, Llm, Make};
use crate::process::Kvatlas;
use crate::proxied::{Proxied, with};

/// One server, which has cached the prompt of `completion`.
fn warm(make: Make) -> Proxied {
    let mut fleet = Proxied::start(0, &["--reveal-hits"]);
    let server = Llm::of_kind("w", Kind { make, ..Kind::default() }, &fleet.script);
    let engine = if make == Make::Vllm {
        "vllm"
    } else if make == Make::Sglang {
        "sglang"
    } else {
        "trtllm"
    };
    fleet.add(server, json!({"engine": engine}));
    fleet.servers[0].engine.lock().unwrap().serve(&prompt(0, 4));
    fleet.service.expect(&prompt(0, 4), &[("w", 64)]);
    fleet
}

fn completion(more: Value) -> Value {
    with(json!({"model": "m", "prompt": prompt(0, 4)}), more)
}

fn predicted(fleet: &Proxied, more: Value) -> String {
    let response = fleet.post(&completion(more)).send().unwrap();
    assert_eq!(response.status(), 200);
    response.headers().get("x-kvatlas-cached-tokens").map_or("0", |it| it.to_str().unwrap()).to_owned()
}

#[test]
fn each_engine_has_its_own_fields_that_forgo_the_cache() {
    let fields = [
        (json!({}), [true, true, true]),
        (json!({"prompt_logprobs": null, "echo": false}), [true, true, true]),
        (json!({"echo": true}), [true, true, true]),
        (json!({"prompt_logprobs": 0}), [false, true, true]),
        (json!({"echo": true, "logprobs": 1}), [false, false, true]),
        (json!({"truncate_prompt_tokens": 20}), [false, true, false]),
        (json!({"session_params": {"id": "s"}}), [true, false, true]),
        (json!({"lora_path": "sql"}), [true, false, true]),
        (json!({"lora_request": {"lora_name": "sql", "lora_int_id": 1}}), [true, true, false]),
        (json!({"extra_key": "tenant"}), [true, false, true]),
        (json!({"cache_salt": ["tenant"]}), [false, false, false]),
    ];
    for (at, make) in [Make::Vllm, Make::Sglang, Make::CppTrtllm].into_iter().enumerate() {
        let fleet = warm(make);
        for (more, hits) in &fields {
            assert_eq!(predicted(&fleet, more.clone()), if hits[at] { "64" } else { "0" }, "{make:?} {more}");
        }
    }
}

#[test]
fn an_extra_key_gets_a_salt_of_its_own_so_that_its_blocks_show() {
    let fleet = warm(Make::Sglang);
    let salt_for = |more| {
        fleet.plan(&[]);
        predicted(&fleet, more);
        let mut sent: Value = serde_json::from_str(&fleet.seen()[0].body).unwrap();
        assert!(sent["extra_key"].is_string());
        sent["cache_salt"].take().as_str().unwrap().to_owned()
    };
    let requests =
        [json!({"extra_key": "a"}), json!({"extra_key": "b"}), json!({"extra_key": "a", "cache_salt": "s"})];
    let [a, b, salted] = requests.clone().map(salt_for);
    assert!(a != b && a != salted && a == salt_for(requests[0].clone()));
}

#[test]
fn the_api_gives_such_requests_no_hit_and_then_doubts_sglangs_plain_blocks() {
    let (service, asked) = (Kvatlas::start(&[]), json!({"token_ids": prompt(0, 4)}));
    let mut engine = service.join("a");
    service.register("a", with(engine.spec(), json!({"engine": "sglang", "loses_state": false})));
    engine.serve(&prompt(0, 4));
    service.expect(&prompt(0, 4), &[("a", 64)]);
    for more in [json!({"extra_key": "tenant"}), json!({"prompt_logprobs": 0})] {
        let request = with(asked.clone(), more);
        assert_eq!(service.sure_and_likely(request.clone()), [0, 0]);
        assert_eq!(
            service.call("POST", "/v1/route", with(request, json!({"model": "m"}))).1["cached_tokens"],
            0
        );
    }
    assert_eq!(service.sure_and_likely(asked), [0, 64]);
}
