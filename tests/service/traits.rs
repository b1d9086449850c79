//! What kvatlas learns from an engine's pages about hits that its events promise and it will not give.

use serde_json::{Value, json};

use crate::discovery::Routes;
use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;
use crate::proxied::with;
use crate::routing::{metrics_page, route};
use crate::verification::report;
use crate::{FIXTURES, eventually};

/// One worker that has cached four blocks.
struct Scene {
    service: Kvatlas,
    routes: Routes,
    engine: Engine,
}

impl Scene {
    fn start(owner: &str, pages: &[(&'static str, Value)], spec: Value, flags: &[&str]) -> Self {
        let (service, routes, mut engine) = (Kvatlas::start(flags), Routes::serve(), Engine::start());
        routes.set("/health", json!({}));
        routes.set("/v1/models", json!({"data": [{"id": "m", "owned_by": owner}]}));
        pages.iter().for_each(|(route, page)| routes.set(route, page.clone()));
        engine.serve(&prompt(0, 4));
        service.register("a", with(with(engine.spec(), json!({"url": routes.url})), spec));
        engine.await_subscriber();
        Self { service, routes, engine }
    }

    fn sglang(server_info: Value) -> Self {
        Self::start("sglang", &[("/server_info", server_info)], json!({}), &[])
    }

    fn vllm(version: &str, metrics: Value, flags: &[&str]) -> Self {
        Self::start(
            "vllm",
            &[("/version", json!({"version": version})), ("/metrics", metrics)],
            json!({}),
            flags,
        )
    }

    #[track_caller]
    fn expect(&self, sure_and_likely: [u64; 2], state: &str) {
        let asked = json!({"token_ids": prompt(0, 4)});
        let observe = || (self.service.sure_and_likely(asked.clone()), self.service.column("state"));
        eventually(observe, (sure_and_likely, json!([state])));
    }

    /// Workers are asked often only while requests are routed.
    #[track_caller]
    fn expect_while_routing(&self, more: Value, tokens: u64) {
        let observe = || {
            self.service.call("POST", "/v1/route", json!({"model": "m", "token_ids": [1]}));
            self.service.sure_and_likely(with(json!({"token_ids": prompt(0, 4)}), more.clone()))[0]
        };
        eventually(observe, tokens);
    }

    fn has_caveat(&self, name: &str) -> bool {
        self.service.column("caveats")[0][name].is_string()
    }

    fn list_adapter(&self, owner: &str, path: &str) {
        let cards = json!([{"id": "m", "owned_by": owner}, {"id": "sql", "parent": "m", "root": path}]);
        self.routes.set("/v1/models", json!({"data": cards}));
    }

    /// Caches four blocks for the adapter, and waits until it has been listed.
    fn serve_adapter(&self) {
        let tokens = &prompt(0, 4)[..64];
        self.engine.publish(json!([{
            "type": "BlockStored", "block_hashes": [1, 2, 3, 4], "parent_block_hash": null, "token_ids": tokens,
            "block_size": 16, "medium": "GPU", "lora_name": "sql",
        }]));
        self.expect_while_routing(json!({"lora_name": "sql"}), 64);
        self.routes.await_requests("/v1/models", self.routes.requests("/v1/models") + 2);
    }
}

#[test]
fn sglang_with_mamba_or_window_layers_has_only_likely_hits() {
    let scheduler = |state| json!({"version": "1.0.1", "internal_states": [state]});
    Scene::sglang(scheduler(json!({"memory_usage": {"token_capacity_swa": null}}))).expect([64, 0], "exact");
    for state in [json!({"max_mamba_cache_size": 64}), json!({"memory_usage": {"token_capacity_swa": 4096}})]
    {
        let scene = Scene::sglang(scheduler(state));
        scene.expect([0, 64], "partial");
        assert!(scene.has_caveat("silent_state_loss"));
    }
    let pages = [
        ("/server_info", json!({"version": "0.5.9"})),
        ("/model_info", json!({"architectures": ["GptOssForCausalLM"]})),
    ];
    Scene::start("sglang", &pages, json!({}), &[]).expect([0, 64], "partial");
}

#[test]
fn routing_goes_by_likely_hits() {
    let scene = Scene::sglang(json!({"uses_mamba_radix_cache": true}));
    let _others = ["b", "c", "d"].map(|name| scene.service.join(name));
    eventually(|| scene.service.sure_and_likely(json!({"token_ids": prompt(0, 4)})), [0, 64]);
    let answer = route(&scene.service, &prompt(0, 4));
    assert_eq!((&answer["worker"], &answer["cached_tokens"]), (&json!("a"), &json!(0)), "{answer}");
}

#[test]
fn a_model_that_an_api_key_hides_must_be_declared() {
    let pages = [("/v1/models", json!(401)), ("/server_info", json!(401))];
    let hidden = Scene::start("sglang", &pages, json!({}), &[]);
    hidden.expect([0, 64], "partial");
    assert!(hidden.has_caveat("unknown_model_kind"));
    Scene::start("sglang", &pages, json!({"loses_state": false}), &[]).expect([64, 0], "exact");
    Scene::start("sglang", &[], json!({"url": null, "loses_state": true}), &[]).expect([0, 64], "partial");
}

#[test]
fn a_drafter_costs_a_block_in_the_releases_where_it_does() {
    let speculating = || json!("vllm:spec_decode_num_drafts_total{engine=\"0\"} 0.0\n");
    Scene::vllm("0.32.0", metrics_page(0), &[]).expect([64, 0], "exact");
    Scene::vllm("0.35.0", speculating(), &[]).expect([64, 0], "exact");
    Scene::vllm("0.32.0", speculating(), &[]).expect([48, 0], "partial");
    for (method, tokens) in [("eagle3", 48), ("ngram", 64)] {
        let config = json!({"vllm_config": {"speculative_config": {"method": method}}});
        let pages = [
            ("/version", json!({"version": "0.32.0"})),
            ("/metrics", speculating()),
            ("/server_info?config_format=json", config),
        ];
        Scene::start("vllm", &pages, json!({}), &[]).expect([tokens, 0], "exact");
    }
}

#[test]
fn a_vllm_that_omits_media_and_salts_has_only_likely_hits_until_its_hashes_are_known() {
    Scene::vllm("0.16.0", metrics_page(0), &[]).expect([0, 64], "partial");
}

#[test]
fn sleep_and_new_weights_empty_a_vllm_before_it_says_so() {
    let page = metrics_page(0).as_str().unwrap().to_owned();
    let asleep = page.replace("sleep_state=\"awake\"} 1.0", "sleep_state=\"awake\"} 0.0");
    let updated = page.clone() + "vllm:rl_weight_update_operation_duration_seconds_count 1.0\n";
    for later in [asleep, updated] {
        let mut scene = Scene::vllm("0.35.0", page.as_str().into(), &[]);
        scene.expect_while_routing(json!({}), 64);
        scene.routes.await_requests("/metrics", 2);
        scene.routes.set("/metrics", later.into());
        scene.expect_while_routing(json!({}), 0);
        scene.expect([0, 0], "partial");
        scene.routes.set("/metrics", page.as_str().into());
        scene.routes.await_requests("/metrics", scene.routes.requests("/metrics") + 2);
        scene.engine.forget_silently();
        scene.engine.publish(json!([{"type": "AllBlocksCleared"}]));
        scene.engine.serve(&prompt(0, 2));
        scene.expect([32, 0], "exact");
    }
}

#[test]
fn a_vllm_without_metrics_is_asked_whether_it_sleeps_and_told_whether_it_drafts() {
    let pages = [("/version", json!({"version": "0.32.0"})), ("/metrics", json!(500))];
    Scene::start("vllm", &pages, json!({}), &[]).expect([48, 0], "partial");
    let scene = Scene::start("vllm", &pages, json!({"has_drafter": false}), &[]);
    scene.expect([64, 0], "exact");
    scene.routes.set("/is_sleeping", json!({"is_sleeping": true}));
    scene.expect([0, 0], "partial");
}

#[test]
fn without_a_url_the_registration_tells_what_it_can() {
    for (spec, hits, state) in [
        (json!({"engine": "sglang"}), [0, 64], "partial"),
        (json!({"engine": "vllm", "engine_version": "0.16.0"}), [0, 64], "partial"),
        (json!({"has_drafter": true}), [48, 0], "exact"),
    ] {
        Scene::start("", &[], with(json!({"url": null}), spec), &[]).expect(hits, state);
    }
}

#[test]
fn new_weights_empty_an_sglang() {
    let pages = [("/server_info", json!({})), ("/model_info", json!({"weight_version": "1"}))];
    let scene = Scene::start("sglang", &pages, json!({}), &[]);
    scene.expect_while_routing(json!({}), 64);
    scene.routes.await_requests("/model_info", 3);
    scene.routes.set("/model_info", json!({"weight_version": "2"}));
    scene.expect_while_routing(json!({}), 0);
}

#[test]
fn an_adapter_that_is_loaded_again_loses_its_hits_and_a_capture_keeps_that() {
    let folder = tempfile::tempdir().unwrap();
    let capture = format!("{}/fleet", folder.path().display());
    let awake = "vllm:num_requests_running 0\n";
    let mut scene = Scene::vllm("0.35.0", awake.into(), &["--record", &capture]);
    scene.list_adapter("vllm", "/first");
    scene.serve_adapter();
    scene.list_adapter("vllm", "/second");
    scene.expect_while_routing(json!({"lora_name": "sql"}), 0);
    scene.expect([64, 0], "partial");
    scene
        .routes
        .set("/metrics", format!("{awake}vllm:engine_sleep_state{{sleep_state=\"awake\"}} 0\n").into());
    scene.expect_while_routing(json!({}), 0);
    assert_eq!(scene.service.terminate(), Some(0));
    for capture in [capture, format!("{FIXTURES}/captures/v2.kvcap")] {
        let (code, result, errors) = report(&["replay", "--check", &capture]);
        assert!(code == Some(0) && result["queries"].as_u64() > Some(4), "{result} {errors}");
    }
}

#[test]
fn a_worker_that_needs_no_discovery_still_has_its_adapters_read() {
    let models = json!({"data": [{"id": "m", "owned_by": "vllm"}, {"id": "sql", "parent": "m"}]});
    let scene = Scene::start("vllm", &[("/v1/models", models)], json!({}), &[]);
    eventually(|| scene.service.call("POST", "/v1/score", json!({"model": "sql", "token_ids": [1]})).0, 200);
}

#[test]
fn sglang_tells_a_reload_from_the_same_path_by_its_id() {
    let info = |id| json!({"version": "1.0.1", "internal_states": [{"loaded_lora_ids": {"sql": id}}]});
    let scene = Scene::sglang(info("a"));
    scene.list_adapter("sglang", "/same");
    scene.serve_adapter();
    scene.routes.set("/server_info", info("b"));
    scene.expect_while_routing(json!({"lora_name": "sql"}), 0);
}
