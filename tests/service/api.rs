//! Requests, good and bad.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;

const FIRST_TOKEN: u32 = 7_654_321;

fn with_two_workers() -> (Kvatlas, [Engine; 2], Vec<u32>) {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(FIRST_TOKEN, 3));
    let mut engines = ["10.0.0.1", "b"].map(|name| service.join(name));
    engines[0].serve(&tokens[..16]);
    engines[1].serve(&tokens);
    service.expect(&tokens, &[("b", 48), ("10.0.0.1", 16)]);
    (service, engines, tokens)
}

#[test]
fn candidates_narrow_the_answer_and_unknown_ones_are_listed() {
    let (service, _engines, tokens) = with_two_workers();
    let best = json!([{"worker": "b", "rank": 0, "cached_tokens": 48, "state": "exact"}]);
    let limited = service.call("POST", "/v1/score", json!({"model": "m", "token_ids": tokens, "limit": 1}));
    assert_eq!(limited, (200, json!({"prompt_tokens": 49, "scores": best})));
    let body = json!({"model": "m", "token_ids": tokens, "workers": ["10.0.0.1:8000", "b", "c"]});
    let expected = json!({"prompt_tokens": 49, "scores": best, "unknown_workers": ["10.0.0.1:8000", "c"]});
    assert_eq!(service.call("POST", "/v1/score", body).1, expected);
}

#[test]
fn a_binary_body_scores_like_json() {
    let (service, _engines, tokens) = with_two_workers();
    let post = |query: &str, body: Vec<u8>| -> Value {
        let request = service.request("POST", &format!("/v1/score{query}"));
        request.header("content-type", "application/octet-stream").body(body).send().unwrap().json().unwrap()
    };
    let bytes: Vec<u8> = tokens.iter().flat_map(|id| id.to_le_bytes()).collect();
    let as_json = service.call("POST", "/v1/score", json!({"model": "m", "token_ids": tokens})).1;
    assert_eq!(post("?model=m&workers=b,10.0.0.1", bytes.clone()), as_json);
    assert_eq!(post("?model=m&cache_salt=s", bytes)["scores"], json!([]));
    for (query, length, word) in
        [("?model=m", 5, "5 bytes"), ("", 4, "`model`"), ("?model=m&salt=s", 4, "salt")]
    {
        assert!(post(query, vec![0; length])["error"]["message"].as_str().unwrap().contains(word), "{word}");
    }
}

#[test]
fn errors_name_their_cause_and_no_prompt_reaches_the_log() {
    let (service, _engines, _) = with_two_workers();
    let ids = |ids: &str| format!(r#"{{"model":"m","token_ids":[{FIRST_TOKEN},{ids}]}}"#);
    let spec = |fields: &str| format!(r#"{{"model":"m","events":"tcp://127.0.0.1:1",{fields}}}"#);
    let mm = json!({"model": "m", "token_ids": [1], "mm": [{"hash": "x", "offset": 1, "length": 1}]});
    let cases = [
        ("POST /v1/score", "{".into(), 400, "EOF"),
        ("POST /v1/score", r#"["m",[1]]"#.into(), 400, "object"),
        ("POST /v1/score", r#"{"model":"m"}"#.into(), 400, "token_ids"),
        ("POST /v1/score", ids("-2"), 400, "token_ids[1]"),
        ("POST /v1/score", ids("1.5"), 400, "token_ids[1]"),
        ("POST /v1/score", ids("01"), 400, "token_ids[1]"),
        ("POST /v1/score", ids("4294967296"), 400, "token_ids[1]"),
        ("POST /v1/score", ids(""), 400, "token_ids"),
        ("POST /v1/score", ids(r#"1],"token_ids":[2"#), 400, "duplicate"),
        ("POST /v1/score", ids(r#"1],"cache_slat":["s""#), 400, "cache_slat"),
        ("POST /v1/score", ids("1") + "x", 400, "trailing"),
        ("POST /v1/score", mm.to_string(), 400, "mm[0]"),
        ("POST /v1/score", r#"{"model":"nonesuch","token_ids":[]}"#.into(), 404, "nonesuch"),
        ("POST /v1/score", ids(&format!("{}1", "1,".repeat(1 << 21))), 413, "2097152"),
        ("POST /v1/score?cache_salt=s", ids("1"), 400, "query"),
        (
            "POST /v1/score",
            ids(&format!(r#"1],"workers":[{}"""#, r#""","#.repeat(20_000))),
            400,
            "16384 items",
        ),
        ("GET /v1/score", String::new(), 405, "GET"),
        ("GET /v2", String::new(), 404, "/v2"),
        ("DELETE /v1/workers/nobody", String::new(), 404, "nobody"),
        ("PUT /v1/workers/w", "{}".into(), 400, "`url`"),
        ("PUT /v1/workers/w", r#"{"events":"tcp://127.0.0.1:1"}"#.into(), 400, "`model`"),
        ("PUT /v1/workers/w", r#"{"model":"m","events":"tcp://*:5557"}"#.into(), 400, "`events`"),
        ("PUT /v1/workers/w", spec(r#""replay":"127.0.0.1:2""#), 400, "`replay`"),
        ("PUT /v1/workers/w", spec(r#""replay":"tcp://127.0.0.1:2","ranks":2"#), 400, "overlap"),
        ("PUT /v1/workers/w", spec(r#""ranks":4000000000"#), 400, "`ranks`"),
        ("PUT /v1/workers/w", spec(r#""ignore_repeated_stores":"false""#), 400, "ignore_repeated_stores"),
        ("PUT /v1/workers/a%0Ab", spec(r#""ranks":1"#), 400, "name"),
        ("PUT /v1/workers/%FF", spec(r#""ranks":1"#), 400, "name"),
    ];
    for (route, body, expected, word) in cases {
        let (method, path) = route.split_once(' ').unwrap();
        let (status, answer) = service.call(method, path, &body);
        let names_it = answer["error"]["message"].as_str().is_some_and(|message| message.contains(word));
        assert!(
            status == expected && names_it && answer["error"]["code"].is_string(),
            "{route} {body:.80}: {answer}"
        );
    }
    assert_eq!(service.column("name"), json!(["10.0.0.1", "b"]));
    assert!(service.metrics().contains("kvatlas_api_errors_total{code=\"unknown_model\"} 1\n"));
    assert!(!service.log().contains(&FIRST_TOKEN.to_string()));
}

#[test]
fn the_longest_prompt_is_scored_and_a_longer_body_is_refused_unread() {
    let (service, _engines, mut tokens) = with_two_workers();
    tokens.resize(1 << 21, u32::MAX);
    service.expect(&tokens, &[("b", 48), ("10.0.0.1", 16)]);
    assert_eq!(service.call("POST", "/v1/score", " ".repeat(40 << 20)).0, 413);

    let (mut socket, mut answer) =
        (TcpStream::connect(&service.url["http://".len()..]).unwrap(), String::new());
    socket
        .write_all(b"POST /v1/score HTTP/1.1\r\nhost: localhost\r\ncontent-length: 999999999999\r\n\r\n")
        .unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("too_large"), "{answer}");
}

#[test]
fn a_token_guards_everything_but_the_probes() {
    let mut service = Kvatlas::start(&["--token=secret"]);
    for (token, status) in [(None, 401), (Some("secre"), 401), (Some("secrets"), 401), (Some("secret"), 200)]
    {
        service.token = token;
        let of = |path| service.call("GET", path, "").0;
        assert_eq!(["/v1/workers", "/v1/snapshot", "/metrics", "/openapi.json"].map(of), [status; 4]);
        assert_eq!(["/healthz", "/readyz"].map(of), [200; 2]);
        assert_eq!(service.call("POST", "/v1/score", "").0, if status == 200 { 400 } else { 401 });
    }
    assert!(!service.log().contains("secre"));
}

#[test]
fn without_a_token_no_other_sites_page_can_use_the_api() {
    let status = |service: &Kvatlas, method, path, headers: &[(&str, &str)]| {
        let request = service.request(method, path).body(r#"{"model":"m","events":"ipc:///nowhere"}"#);
        headers.iter().fold(request, |it, &(name, value)| it.header(name, value)).send().unwrap().status()
    };
    let (service, waived) = (Kvatlas::start(&[]), Kvatlas::start(&["--allow-unauthenticated"]));
    let (site, rebound) = (("origin", "http://site.example"), ("host", "site.example"));
    for headers in [
        &[site][..],
        &[site, rebound],
        &[site, rebound, ("sec-fetch-site", "same-origin")],
        &[("origin", "null")],
        &[("origin", "http://localhost:3000"), ("host", "localhost:8080"), ("sec-fetch-site", "same-site")],
        &[("host", "localhost.site.example")],
    ] {
        assert_eq!(status(&service, "PUT", "/v1/workers/w", headers), 403, "{headers:?}");
    }
    assert_eq!(status(&service, "POST", "/register", &[site]), 403);
    assert_eq!(status(&service, "GET", "/v1/snapshot", &[rebound]), 403);
    assert_eq!(status(&waived, "PUT", "/v1/workers/w", &[site]), 403);
    assert_eq!((service.column("name"), waived.column("name")), (json!([]), json!([])));

    for headers in [&[("origin", &*service.url)][..], &[("host", "LocalHost:9")], &[("host", "[::1]:9")]] {
        assert_eq!(status(&service, "PUT", "/v1/workers/w", headers), 200, "{headers:?}");
    }
    assert_eq!(status(&service, "GET", "/readyz", &[rebound]), 200);
    assert_eq!(status(&waived, "PUT", "/v1/workers/w", &[rebound]), 200);
}

#[test]
fn a_name_stays_text_in_answers_and_metrics() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 1));
    let mut engine = service.join("a%22%5C%2F%C3%A9");
    engine.serve(&tokens);
    service.expect(&tokens, &[("a\"\\/é", 16)]);
    let line = r#"kvatlas_stream_state{worker="a\"\\/é",rank="0",model="m",state="exact"} 1"#;
    assert!(service.metrics().lines().any(|it| it == line), "{}", service.metrics());
}

#[test]
fn the_manual_and_the_openapi_document_match_what_is_served() {
    let (service, _engines, _) = with_two_workers();
    let (manual, document) = (include_str!("../../docs/api.md"), service.call("GET", "/openapi.json", "").1);
    let mut routes = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let target =
                path.replace("{name}", "nobody").replace("{id}", "0").replace("idlez", "idlez?seconds=0");
            let code = &service.call(&method, &target, "").1["error"]["code"];
            assert!(code != "unknown_route" && code != "wrong_method", "{method} {path}");
            assert!(manual.contains(&format!("| `{method} {path}` |")), "{method} {path}");
            routes += 1;
        }
    }
    assert_eq!(routes, 23);
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        assert!(
            document["components"]["schemas"][reference.split('"').next().unwrap()].is_object(),
            "{reference:.30}"
        );
    }
    for line in service.metrics().lines().filter_map(|line| line.strip_prefix("# TYPE kvatlas_")) {
        assert!(manual.contains(&format!("`{}", line.split(' ').next().unwrap())), "{line}");
    }
}
