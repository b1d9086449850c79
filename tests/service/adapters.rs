//! The same requests through the API, the proxy and the picker.

use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue};
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_client::ExternalProcessorClient;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{HttpBody, HttpHeaders, ProcessingRequest};
use serde_json::{Value, json};

use crate::disaggregation::split;
use crate::engine::prompt;
use crate::llm::{Kind, Llm, Make};
use crate::proxied::{Proxied, with};

const PICKER: &[&str] = &["--ext-proc-listen=127.0.0.1:0"];

/// The prefill worker's name and that of the one that answers, or an error's code.
type Outcome = Result<[String; 2], String>;

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn through_api(fleet: &Proxied, request: &Value) -> Outcome {
    let body = json!({"model": request["model"], "token_ids": request["prompt"]});
    let (status, answer) = fleet.service.call("POST", "/v1/route", body);
    for lease in [&answer["lease"], &answer["prefill"]["lease"]].into_iter().filter_map(Value::as_str) {
        fleet.service.call("DELETE", &format!("/v1/leases/{lease}"), "");
    }
    let workers = [&answer["prefill"]["worker"], &answer["worker"]].map(text);
    if status == 200 { Ok(workers) } else { Err(text(&answer["error"]["code"])) }
}

fn through_proxy(fleet: &Proxied, request: &Value) -> Outcome {
    let response = fleet.post(request).send().unwrap();
    let header = |name| response.headers().get(name).map_or("", |it| it.to_str().unwrap()).to_owned();
    let workers = ["x-kvatlas-prefill-worker", "x-kvatlas-worker"].map(header);
    if response.status() == 200 {
        Ok(workers)
    } else {
        Err(text(&response.json::<Value>().unwrap()["error"]["code"]))
    }
}

fn through_picker(fleet: &Proxied, request: &Value) -> Outcome {
    let path = HeaderValue { key: ":path".into(), value: "/v1/completions".into(), ..HeaderValue::default() };
    let headers = HttpHeaders { headers: Some(HeaderMap { headers: vec![path] }), ..HttpHeaders::default() };
    let body = HttpBody { body: request.to_string().into(), end_of_stream: true, ..HttpBody::default() };
    let messages = [Request::RequestHeaders(headers), Request::RequestBody(body)]
        .map(|request| ProcessingRequest { request: Some(request), ..ProcessingRequest::default() });
    let address = format!("http://{}", text(&fleet.service.logged("picking endpoints")["address"]));
    let first_reply = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut client = ExternalProcessorClient::connect(address).await.unwrap();
        let mut replies = client.process(futures_util::stream::iter(messages)).await.unwrap().into_inner();
        replies.message().await.unwrap().unwrap().response.unwrap()
    });
    let set = match first_reply {
        Response::RequestHeaders(reply) => reply.response.unwrap().header_mutation.unwrap().set_headers,
        Response::ImmediateResponse(refusal) => {
            return Err(text(
                &serde_json::from_slice::<Value>(refusal.body.as_ref()).unwrap()["error"]["code"],
            ));
        }
        other => panic!("{other:?}"),
    };
    let worker_in = |name: &str| {
        let header = set.iter().filter_map(|it| it.header.as_ref()).find(|it| it.key == name)?;
        let server = fleet.servers.iter().find(|it| it.url.as_bytes().ends_with(&header.raw_value)).unwrap();
        Some(server.name.clone())
    };
    Ok(["x-prefiller-host-port", "x-gateway-destination-endpoint"]
        .map(|name| worker_in(name).unwrap_or_default()))
}

fn second_of_two_holds_the_prompt() -> Proxied {
    let fleet = Proxied::start(2, PICKER);
    fleet.servers[1].engine.lock().unwrap().serve(&prompt(0, 64));
    fleet.await_events();
    fleet
}

fn second_of_two_has_the_adapter() -> Proxied {
    let mut fleet = one_worker();
    fleet.servers[0].engine.lock().unwrap().serve(&prompt(0, 64));
    let kind = Kind { adapter: Some("poems"), ..Kind::default() };
    fleet.add(Llm::of_kind("tuned", kind, &fleet.script), json!({}));
    fleet
}

fn one_worker() -> Proxied {
    Proxied::start(1, PICKER)
}

fn two_models() -> Proxied {
    let mut fleet = one_worker();
    fleet.add(Llm::start("other", &fleet.script), json!({"model": "other"}));
    fleet
}

fn one_model_that_is_left() -> Proxied {
    let fleet = two_models();
    fleet.service.call("DELETE", "/v1/workers/other", "");
    fleet
}

fn one_model_so_far() -> Proxied {
    let fleet = one_worker();
    fleet.service.register("starting", json!({"url": "http://127.0.0.1:1"}));
    fleet
}

fn drained() -> Proxied {
    let fleet = one_worker();
    fleet.service.register("w0", with(fleet.servers[0].spec(), json!({"cordoned": true})));
    fleet
}

fn pair() -> Proxied {
    split(Make::Vllm, &["p1", "d1"], PICKER)
}

fn pair_of_two_versions() -> Proxied {
    split(Make::Vllm, &["p1", "d2"], PICKER)
}

#[test]
fn every_adapter_decides_alike() {
    let all: &[fn(&Proxied, &Value) -> Outcome] = &[through_api, through_picker, through_proxy];
    // The API is not given the request itself.
    let with_bodies = &all[1..];
    for (start, more, adapters, expected) in [
        (second_of_two_holds_the_prompt as fn() -> Proxied, json!({}), all, Ok(["", "w1"])),
        (one_worker, json!({"model": "a new adapter"}), with_bodies, Ok(["", "w0"])),
        (second_of_two_has_the_adapter, json!({"model": "poems"}), all, Ok(["", "tuned"])),
        (two_models, json!({"model": "a third"}), all, Err("unknown_model")),
        (one_model_that_is_left, json!({"model": "other"}), all, Err("no_healthy_worker")),
        (one_model_so_far, json!({"model": "other"}), all, Err("unknown_model")),
        (drained, json!({}), all, Err("no_healthy_worker")),
        (pair, json!({}), all, Ok(["p1", "d1"])),
        (pair, json!({"n": 2}), with_bodies, Ok(["", "d1"])),
        (pair_of_two_versions, json!({}), all, Err("no_compatible_pair")),
    ] {
        let (fleet, request) = (start(), with(json!({"model": "m", "prompt": prompt(0, 64)}), more.clone()));
        let expected = expected.map(|names| names.map(str::to_owned)).map_err(str::to_owned);
        for (at, adapter) in adapters.iter().enumerate() {
            assert_eq!(adapter(&fleet, &request), expected, "adapter {at} with {more}");
            fleet.expect_nothing_open();
        }
    }
}
