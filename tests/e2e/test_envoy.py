"""Requests through real Envoy."""

import json
from select import select

import pytest

from engine import Engine, prompt
from gateway import address_of, start_envoy
from harness import Kvatlas, begin, call, eventually, free_port, make_certificate

DESTINATION = "x-gateway-destination-endpoint"
MODES = {"full-duplex": ("FULL_DUPLEX_STREAMED", "FULL_DUPLEX_STREAMED"), "buffered": ("BUFFERED", "STREAMED")}
# In this one the picker chooses before it sees the prompt.
ALL_MODES = {**MODES, "streamed": ("STREAMED", "STREAMED")}


class Fleet:
    def __init__(self, scene, mode, *flags, change=lambda _: None, roles=(None, None, None)):
        def configure(config):
            config.modes["request_body_mode"], config.modes["response_body_mode"] = ALL_MODES[mode]
            change(config)

        self.engines = [Engine(scene) for _ in roles]
        self.service = Kvatlas(scene, "--ext-proc-listen=127.0.0.1:0", *flags)
        for number, (engine, role) in enumerate(zip(self.engines, roles, strict=True)):
            # Envoy takes only addresses, so kvatlas has to resolve the name.
            url = engine.url.replace("127.0.0.1", "localhost") if number == 1 else engine.url
            self.service.call("PUT", f"/v1/workers/{number}", {"url": url, "role": role})
        self.url = start_envoy(scene, self.service, configure)
        eventually(lambda: set(self.service.column("state").values()), {"idle"})
        eventually(lambda: set(self.service.column("health").values()), {"healthy"})

    def cache(self, number, tokens):
        self.engines[number].serve(tokens)
        eventually(lambda: self.service.column("last_seq")[str(number)], self.engines[number].last_seq())

    def complete(self, tokens, headers=None):
        return call("POST", f"{self.url}/v1/completions", {"model": "m", "prompt": tokens}, headers)

    def counts(self):
        return [len(engine.seen) for engine in self.engines]

    def load(self, number):
        load = self.service.column("load")[str(number)]
        return load["leases"], load["queued_tokens"]


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def test_a_request_reaches_the_holder_of_its_prefix_byte_for_byte(scene, mode):
    fleet = Fleet(scene, mode)
    for number, engine in enumerate(fleet.engines):
        tokens = prompt(10_000 * (number + 1), 64)
        fleet.cache(number, tokens)
        body = f'{{ "z" : "\\u00e9 é{"x" * 300_000}",\n"prompt":{tokens},"model":"m","max_tokens":20000 }} '.encode()
        other = fleet.engines[number - 1].address
        forged = {DESTINATION: other, "x-prefiller-host-port": other, "x-data-parallel-rank": "7", "x-own": "kept"}
        for content in (body, iter([body[:7], body[7:99_999], body[99_999:]])):
            answer = call("POST", f"{fleet.url}/v1/completions?x=1", content, forged)
            seen = engine.seen.pop()
            assert (answer.status, seen.body, answer.body) == (200, body, seen.answer)
            assert [seen.headers[name] for name in forged] == [engine.address, None, None, "kept"]
    eventually(lambda: [it["exact"] for it in fleet.service.column("reuse").values()], [2, 2, 2])
    eventually(lambda: fleet.service.metric("leases"), 0)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_client_cannot_steer_an_engine(scene, mode):
    fleet = Fleet(scene, mode, roles=(None,))
    url, seen = f"{fleet.url}/v1/completions", fleet.engines[0].seen
    clean = {"model": "m", "prompt": [1, 2], "user": "x" * 300_000, "vllm_xargs": {"own": 1}}
    steering = {"kv_transfer_params": {"remote_host": "127.0.0.1"}, "bootstrap_host": "127.0.0.1"}
    headers = {"x-kv-cache-source-host-port": "127.0.0.1:1", "x-override-bootstrap-host": "127.0.0.1"}
    body = json.dumps({**clean, **steering, "vllm_xargs": {"own": 1, **steering}})
    for request in (json.dumps(clean).encode(), body.encode()):
        for content in (request, iter([request[:7], request[7:99_999], request[99_999:]])):
            assert call("POST", url, content, headers).status == 200
            last = seen.pop()
            assert json.loads(last.body) == clean and not any(name in last.headers for name in headers)
    # Python reads both of these.
    for unreadable in (body.encode("utf-16"), body.replace('"own": 1', '"own": NaN').encode()):
        assert call("POST", url, unreadable).status == 400
    assert not any(it.body for it in seen)


def test_a_chat_is_tokenized_and_follows_its_first_turn(scene, mode):
    fleet = Fleet(scene, mode, "--tokenizer=m=HuggingFaceTB/SmolLM2-135M-Instruct", "--tokenize-timeout=50s")

    def tokenize(request):
        return fleet.service.call("POST", "/v1/tokenize", request).json()["token_ids"]

    for number, engine in enumerate(fleet.engines):
        engine.tokenize = tokenize
        chat = {"model": "m", "messages": [{"role": "user", "content": f"{number} is a number. " * 60}]}
        fleet.cache(number, tokenize(chat))
        chat["messages"] += [{"role": "assistant", "content": "It is."}, {"role": "user", "content": "Why?"}]
        usage = call("POST", f"{fleet.url}/v1/chat/completions", chat).json()["usage"]
        assert len(engine.seen) == 1 and usage["prompt_tokens_details"]["cached_tokens"] > 256


def test_the_lease_follows_the_response(scene, mode):
    fleet = Fleet(scene, mode)
    holder = fleet.engines[2]
    for blocks, hangs_up in ((65, False), (66, True)):
        fleet.cache(2, prompt(1, 64))
        holder.may_begin.clear()
        holder.may_end.clear()
        request = {"model": "m", "prompt": prompt(1, blocks), "stream": True}
        connection = begin("POST", f"{fleet.url}/v1/completions", request, {"x-hold": "1"})
        eventually(lambda: fleet.load(2)[0] == 1 and fleet.load(2)[1] > 0)
        holder.may_begin.set()
        response = connection.getresponse()
        assert b"first" in response.readline()
        assert fleet.load(2) == (1, 0)
        if not hangs_up:
            holder.may_end.set()
            assert response.read().endswith(b"data: [DONE]\n\n")
        response.close()
        connection.close()
        eventually(lambda: fleet.load(2), (0, 0))
    assert fleet.service.column("reuse")["2"]["delivered_tokens"] == 1024


def test_a_request_waits_in_the_queue_until_its_worker_is_free_or_its_client_leaves(scene, mode):
    flags = "--tenant-header=x-team", "--queue-limit=2"
    fleet = Fleet(scene, mode, *flags, roles=(None,))
    engine, url = fleet.engines[0], f"{fleet.url}/v1/completions"

    def send(first, headers):
        return begin("POST", url, {"model": "m", "prompt": prompt(first, 600), "stream": True}, headers)

    def waiting():
        return [it["tenant"] for it in fleet.service.call("GET", "/v1/status").json()["queues"][0]["waiting"]]

    first = send(1, {"x-hold": "1"})
    eventually(fleet.counts, [1])
    leaving, staying = send(10_000, {"x-team": "a"}), send(20_000, {"x-team": "b", "x-vllm-priority": "-1"})
    eventually(waiting, ["a", "b"])
    refusal = send(30_000, {"x-team": "a"}).getresponse()
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "5")
    leaving.close()
    eventually(waiting, ["b"])
    engine.may_begin.set()
    assert staying.getresponse().read().endswith(b"data: [DONE]\n\n")
    assert fleet.counts() == [2] and "x-vllm-priority" not in engine.seen[-1].headers
    first.close()


def set_subset(config):
    """As a gateway's own filter would, here from a header."""
    code = """function envoy_on_request(request)
      local given, subset = request:headers():get("x-subset"), {}
      for entry in given:gmatch("[^,]+") do table.insert(subset, entry) end
      request:streamInfo():dynamicMetadata():set("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", subset)
    end"""
    lua = {"@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua"}
    config.filters.insert(0, {"name": "lua", "typed_config": {**lua, "default_source_code": {"inline_string": code}}})


def test_the_subset_binds(scene, mode):
    fleet, tokens = Fleet(scene, mode, change=set_subset), prompt(1, 64)
    fleet.cache(0, tokens)
    assert fleet.complete(tokens, {"x-subset": "127.0.0.1"}).status == 200
    assert fleet.complete(tokens, {"x-subset": f"127.0.0.9:1,{fleet.engines[1].address}"}).status == 200
    for subset in (",", "127.0.0.9:1", "nonsense"):
        answer = fleet.complete(tokens, {"x-subset": subset})
        assert (answer.status, answer.json()["error"]["code"]) == (503, "no_healthy_worker")
    assert fleet.counts() == [1, 1, 0]


def test_what_has_no_prompt_goes_by_load_and_nothing_passes_without_the_picker(scene, mode):
    fleet = Fleet(scene, mode)
    assert call("GET", f"{fleet.url}/v1/models").json()["data"][0]["id"] == "m"
    assert call("POST", f"{fleet.url}/v1/embeddings", {"model": "m", "input": "x"}).status == 200
    assert call("POST", f"{fleet.url}/v1/completions", {"model": "new-adapter", "prompt": [1]}).status == 200
    for body in (b"{", b"", iter([])):
        assert call("POST", f"{fleet.url}/v1/completions", body).status == 400
    assert call("POST", f"{fleet.url}/reset_prefix_cache", {}).status == 404
    assert sum(fleet.counts()) == 5
    eventually(lambda: fleet.service.metric("leases"), 0)

    fleet.service.call("PUT", "/v1/workers/x", {"model": "other", "events": fleet.engines[0].events})
    assert call("POST", f"{fleet.url}/v1/completions", {"model": "third", "prompt": [1]}).status == 404
    assert call("POST", f"{fleet.url}/v1/completions", {"model": "other", "prompt": [1]}).status == 503
    fleet.service.process.kill()
    fleet.service.process.wait()
    assert fleet.complete([1], {DESTINATION: fleet.engines[0].address}).status == 500
    assert sum(fleet.counts()) == 5


def test_messages_and_responses_follow_their_prefix(scene):
    fleet = Fleet(scene, "full-duplex", "--tokenizer=m=HuggingFaceTB/SmolLM2-135M-Instruct", "--tokenize-timeout=50s")
    for number, (route, field) in enumerate([("/v1/messages", "messages"), ("/v1/responses", "input")]):
        request = {"model": "m", field: [{"role": "user", "content": f"{route} " * 200}]}
        fleet.cache(number, fleet.service.call("POST", "/v1/tokenize", {**request, "route": route}).json()["token_ids"])
        assert {call("POST", f"{fleet.url}{route}?beta=true", request).status for _ in range(4)} == {200}
    assert fleet.counts() == [4, 4, 0]


@pytest.mark.parametrize("status", [500, 400])
def test_a_worker_loses_its_traffic_for_its_own_errors_alone(scene, status):
    fleet, tokens = Fleet(scene, "full-duplex"), prompt(1, 64)
    fleet.cache(0, tokens)
    fleet.engines[0].refuses_with = status
    assert [fleet.complete(tokens).status for _ in range(6)] == [status] * 3 + [200 if status == 500 else 400] * 3


def test_a_request_whose_worker_dies_goes_to_another_and_is_logged_and_counted(scene):
    configs = []
    fleet, tokens = Fleet(scene, "full-duplex", change=configs.append), prompt(1, 64)
    fleet.cache(0, tokens)
    fleet.engines[0].close()
    answer = call("POST", f"{fleet.url}/v1/completions?key=secret", {"model": "m", "prompt": tokens})
    assert answer.status == 200 and sum(fleet.counts()) == 1

    eventually(lambda: fleet.service.column("health")["0"], "unhealthy")
    fleet.cache(2, prompt(5000, 64))
    fleet.engines[2].refuses_with = 503
    assert fleet.complete(prompt(5000, 64)).status == 200

    def logged():
        return [json.loads(it) for it in scene.logs[-1].read_text().split("\n")[:-1] if it.startswith("{")]

    eventually(lambda: [it["status"] for it in logged() if it.get("path") == "/v1/completions"], [200, 200])
    assert logged()[-1]["attempts"] == 2 and fleet.engines[2].address in [it.get("worker") for it in logged()]
    # With no other worker left, those that have failed are tried again.
    fleet.engines[1].refuses_with, before = 503, sum(fleet.counts())
    assert fleet.complete(prompt(5000, 64)).status == 503 and sum(fleet.counts()) == before + 4
    assert "secret" not in str(logged())
    statistics = f"http://127.0.0.1:{address_of(configs[0].statistics)['port_value']}"
    assert b"envoy_cluster_upstream_rq_retry_success" in call("GET", f"{statistics}/stats/prometheus").body
    assert [call("POST", f"{statistics}/quitquitquit").status, call("GET", f"{statistics}/ready").status] == [404, 200]


def test_a_pod_can_wait_until_its_streams_have_ended(scene):
    fleet = Fleet(scene, "full-duplex", "--lease-timeout=1s", roles=(None,))
    fleet.engines[0].may_begin.set()
    request = {"model": "m", "prompt": [1], "stream": True}
    stream = begin("POST", f"{fleet.url}/v1/completions", request, {"x-hold": "1"}).getresponse()
    assert b"first" in stream.readline()
    hook = begin("GET", f"{fleet.service.url}/idlez?seconds=0")
    eventually(lambda: fleet.load(0), (0, 0))
    assert select([hook.sock], [], [], 1)[0] == []
    fleet.engines[0].may_end.set()
    assert stream.read().endswith(b"[DONE]\n\n") and hook.getresponse().status == 200
    hook = begin("GET", f"{fleet.service.url}/idlez?seconds=1")
    eventually(lambda: call("GET", f"{fleet.url}/health").status == 200 and bool(select([hook.sock], [], [], 0)[0]))


def test_a_request_on_a_silent_worker_ends(scene):
    fleet = Fleet(scene, "full-duplex", roles=(None,))
    held = begin("POST", f"{fleet.url}/v1/messages", {"model": "m"}, {"x-hold": "1"})
    eventually(lambda: fleet.engines[0].running, 1)
    fleet.engines[0].is_silent = True
    response = held.getresponse()
    assert (response.status, json.load(response)["type"]) == (502, "error")


def test_a_decode_worker_is_told_its_prefill_worker(scene):
    fleet, tokens = Fleet(scene, "full-duplex", roles=("prefill", "prefill", "decode")), prompt(1, 64)
    fleet.cache(1, tokens)
    assert fleet.complete(tokens).status == 200
    assert fleet.engines[2].seen[0].headers["x-prefiller-host-port"] == fleet.engines[1].address
    eventually(lambda: fleet.service.metric("leases"), 0)


def test_a_prefill_worker_is_no_fallback(scene):
    fleet = Fleet(scene, "full-duplex", "--ext-proc-fallbacks=2", roles=("both", "prefill", "decode"))
    fleet.cache(0, prompt(1, 64))
    assert fleet.complete(prompt(1, 64)).status == 200
    assert fleet.engines[0].seen[0].headers[DESTINATION] == fleet.engines[0].address


def test_envoy_takes_a_fallback_from_the_metadata_and_the_lease_moves(scene):
    dead = free_port()

    def endpoint(address):
        host, port = address.split(":")
        return {"endpoint": {"address": {"socket_address": {"address": host, "port_value": int(port)}}}}

    def use_fallbacks(config):
        policies = "type.googleapis.com/envoy.extensions.load_balancing_policies"

        def policy(name, kind, **fields):
            typed = {"@type": f"{policies}.{name}.v3.{kind}", **fields}
            return {"policies": [{"typed_extension_config": {"name": name, "typed_config": typed}}]}

        for key in ("lb_policy", "original_dst_lb_config"):
            del config.engines[key]
        source = {"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}
        served = {"key": "envoy.lb", "path": [{"key": f"{DESTINATION}-served"}]}
        endpoints = [endpoint(it) for it in (f"127.0.0.1:{dead}", survivor.address)]
        config.engines.update(
            type="STATIC",
            load_assignment={"cluster_name": "engines", "endpoints": [{"lb_endpoints": endpoints}]},
            load_balancing_policy=policy(
                "override_host",
                "OverrideHost",
                override_host_sources=[source],
                selected_host_key=served,
                fallback_policy=policy("round_robin", "RoundRobin"),
            ),
        )
        manager = config.listener["filter_chains"][0]["filters"][0]["typed_config"]
        manager["route_config"]["virtual_hosts"][0]["retry_policy"] = {"retry_on": "connect-failure"}

    holder, survivor, tokens = Engine(scene), Engine(scene), prompt(1, 64)
    service = Kvatlas(scene, "--ext-proc-listen=127.0.0.1:0", "--ext-proc-fallbacks=2")
    for name, engine, port in (("holder", holder, dead), ("survivor", survivor, None)):
        # Neither has answered over HTTP as far as kvatlas can tell, so the hit decides.
        url = f"http://127.0.0.1:{port}" if port else engine.url
        spec = {"url": url, "model": "m", "events": engine.events, "replay": engine.replay}
        if not port:
            engine.hangs_up_on_get = True
        service.call("PUT", f"/v1/workers/{name}", spec)
    eventually(lambda: set(service.column("state").values()), {"idle"})
    holder.serve(tokens)
    eventually(lambda: service.scores(tokens), {"holder": 1024})
    survivor.may_begin.set()
    request = {"model": "m", "prompt": tokens, "stream": True}
    url = f"{start_envoy(scene, service, use_fallbacks)}/v1/completions"
    connection = begin("POST", url, request, {"x-hold": "1"})
    assert b"first" in connection.getresponse().readline()
    assert survivor.seen[0].headers[DESTINATION] == f"127.0.0.1:{dead},{survivor.address}"
    assert {name: load["leases"] for name, load in service.column("load").items()} == {"holder": 0, "survivor": 1}
    assert service.metric("route_prompt_tokens_total") == len(tokens)
    connection.close()


def test_the_picker_speaks_tls_and_finishes_its_requests_at_sigterm(scene):
    certificate, key = make_certificate(scene.folder, "picker")

    def use_tls(config):
        trust = {"validation_context": {"trusted_ca": {"filename": str(certificate)}}, "alpn_protocols": ["h2"]}
        kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
        config.picker["transport_socket"] = {
            "name": "tls",
            "typed_config": {"@type": kind, "common_tls_context": trust},
        }

    flags = f"--ext-proc-cert={certificate}", f"--ext-proc-key={key}"
    fleet = Fleet(scene, "full-duplex", *flags, change=use_tls, roles=[None])
    fleet.engines[0].may_begin.set()
    request = json.dumps({"model": "m", "prompt": [1], "stream": True}).encode()
    response = begin("POST", f"{fleet.url}/v1/completions", request, {"x-hold": "1"}).getresponse()
    assert b"first" in response.readline()
    fleet.service.process.terminate()
    eventually(lambda: fleet.service.call("GET", "/readyz").status, 503)
    fleet.engines[0].may_end.set()
    assert response.read().endswith(b"data: [DONE]\n\n") and fleet.service.process.wait() == 0
