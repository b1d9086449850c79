"""Two real vLLM servers behind the proxy. Each part in `main` can be named as an argument."""

import base64
import json
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import openai
from openai.types.chat import ChatCompletionMessageParam
from playwright.sync_api import expect

import real_queue
import real_tracing
from agents import ROUTES, Task
from browser import open_page
from harness import BINARY, ROOT, Kvatlas, Scene, call, eventually, free_port, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VENV = Path(os.environ.get("VLLM_VENV", ROOT / "target/vllm"))
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS, TURNS, AGENTS = 8, 5, 4
# Its attention on the CPU needs blocks of 32. Together the caches hold all chats, and one alone does not.
BLOCK_TOKENS, BLOCKS, STEP_TOKENS = 32, 96, 256
START_PATIENCE = 900
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
    # Nothing is to leave this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

Messages = list[ChatCompletionMessageParam]


class Vllm:
    def __init__(
        self, scene: Scene, model: str = MODEL, *options: str, blocks: int = BLOCKS, env: dict[str, str] | None = None
    ) -> None:
        self.blocks, self.env = blocks, {**ENVIRONMENT, **(env or {})}
        self.scene, self.port, self.model, self.options = scene, free_port(), model, options
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        """Each start has other event ports, which kvatlas has to find."""
        sockets = {"endpoint": "tcp://*:0", "replay_endpoint": f"tcp://127.0.0.1:{free_port()}"}
        events = json.dumps({"enable_kv_cache_events": True, "publisher": "zmq", **sockets})
        options = (
            f"--host 127.0.0.1 --port {self.port} --dtype float32 --enforce-eager --max-model-len 1024 "
            f"--max-num-seqs 8 --max-num-batched-tokens {STEP_TOKENS} --block-size {BLOCK_TOKENS} "
            f"--num-gpu-blocks-override {self.blocks} --enable-prefix-caching --enable-prompt-tokens-details"
        )
        command = [str(VENV / "bin/vllm"), "serve", self.model, *options.split(), *self.options]
        command += ["--kv-events-config", events]
        self.process, self.log = self.scene.start(*command, env=self.env), self.scene.logs[-1]

    def await_health(self) -> None:
        def status() -> int:
            assert self.process.poll() is None, self.log.read_text()[-20_000:]
            time.sleep(0.5)
            return call("GET", f"{self.url}/health").status

        eventually(status, 200, START_PATIENCE)


@dataclass
class Result:
    reply: str
    prompt_tokens: int
    predicted: int
    delivered: int
    first_token_seconds: float


class Proxy:
    def __init__(self, scene: Scene, engines: list[Vllm], *flags: str, env: dict[str, str] | None = None) -> None:
        workers = [f"--worker={engine.url}" for engine in engines]
        self.service = Kvatlas(scene, "--proxy-listen=127.0.0.1:0", "--reveal-hits", *workers, *flags, env=env)
        address = self.service.logged("proxying")["address"]
        self.url = f"http://{address}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.await_workers()
        # So that loading the tokenizer counts for no request.
        assert "fallback" not in self.service.call("POST", "/v1/tokenize", {"model": MODEL, "prompt": "a"}).json()

    def await_workers(self) -> None:
        eventually(lambda: list(self.service.column("health").values()), ["healthy"] * 2)
        eventually(lambda: set(self.service.column("state").values()) <= {"exact", "idle"})

    def ask(self, messages: Messages, headers: dict[str, str] | None = None) -> Result:
        began, first_token, reply, usage = time.monotonic(), None, "", None
        stream = self.client.chat.completions.create(
            model=MODEL,
            messages=messages,
            temperature=0,
            max_tokens=16,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers=headers,
        )
        for chunk in stream:
            first_token, usage = first_token or time.monotonic() - began, chunk.usage
            reply += "".join(choice.delta.content or "" for choice in chunk.choices)
        assert first_token and usage, "the stream did not end"
        delivered = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        predicted = int(stream.response.headers["x-kvatlas-cached-tokens"])
        return Result(reply, usage.prompt_tokens, predicted, delivered or 0, first_token)


def chats(seed: int, count: int) -> Iterator[Messages]:
    """Each turn's messages, in a random order of chats. The caller appends the reply."""
    chance = random.Random(seed)
    things = ["apples", "bolts", "candles", "drums", "eggs", "flags", "gloves", "hats", "inks", "jars"]
    stock = [
        " ".join(f"Shelf {shelf} has {chance.randrange(100)} {chance.choice(things)}." for shelf in range(30))
        for _ in range(count)
    ]
    histories: list[Messages] = [[{"role": "system", "content": f"Store {at}. {it}"}] for at, it in enumerate(stock)]
    for history in chance.sample(histories * TURNS, count * TURNS):
        history.append({"role": "user", "content": f"What is on shelf {chance.randrange(30)}?"})
        yield history


def converse(proxy: Proxy, messages: Messages) -> Result:
    result = proxy.ask(messages)
    messages.append({"role": "assistant", "content": result.reply})
    return result


def report(name: str, results: list[Result]) -> None:
    exact = sum(it.predicted == it.delivered for it in results)
    share = sum(it.delivered for it in results) / sum(it.prompt_tokens for it in results)
    seconds = [it.first_token_seconds for it in results]
    times = f"mean {statistics.mean(seconds):.2f} s, median {statistics.median(seconds):.2f} s"
    print(f"{name}: {exact} of {len(results)} exact; {share:.1%} cached; first token {times}", flush=True)
    too_high = {number: it for number, it in enumerate(results) if it.predicted > it.delivered}
    assert not too_high, too_high
    assert exact >= 0.9 * len(results)


def empty_caches(engines: list[Vllm]) -> None:
    for engine in engines:
        assert call("POST", f"{engine.url}/reset_prefix_cache").status == 200
        # Only a request makes it announce the reset. Besides, the first one of a process is slow.
        call("POST", f"{engine.url}/v1/completions", {"model": MODEL, "prompt": "a " * 300, "max_tokens": 2})


def compare_policies(scene: Scene, engines: list[Vllm]) -> None:
    def begin(policy: str) -> Proxy:
        empty_caches(engines)
        return Proxy(scene, engines, f"--policy={policy}")

    proxy, requests, results = begin("default"), [], []
    for messages in chats(1, CHATS):
        requests.append(list(messages))
        results.append(converse(proxy, messages))
    print(f"{len(results)} prompts of {statistics.mean(it.prompt_tokens for it in results):.0f} tokens on average")
    report("default", results)
    proxy.service.stop()
    proxy = begin("round-robin")
    report("round-robin", [proxy.ask(messages) for messages in requests])
    proxy.service.stop()


def survive_restarts(scene: Scene, engines: list[Vllm]) -> None:
    capture = scene.folder / "fleet.kvcap"
    flags = f"--record={capture}", f"--state-dir={scene.folder / 'state'}"
    proxy, results = Proxy(scene, engines, *flags), []
    for number, messages in enumerate(chats(2, CHATS - 2)):
        if number == 8:
            Scene.kill(engines[0].process)
        elif number == 14:
            engines[0].start()
            engines[0].await_health()
            proxy.await_workers()
        elif number == 22:
            proxy.service.stop()
            proxy = Proxy(scene, engines, *flags)
            proxy.service.logged("restored from disk")
        results.append(converse(proxy, messages))
    report("through restarts", results)
    print("doctor:", run(BINARY, "doctor", proxy.service.url).strip())
    proxy.service.stop()
    replayed = json.loads(run(BINARY, "replay", capture, "--check", "--json"))
    verified = json.loads(run(BINARY, "verify", capture, "--json"))
    print(f"replay: {replayed['wrong']} of {replayed['queries']} wrong")
    print("verify:", {key: verified[key] for key in ("algorithm", "verified", "mismatched", "unverifiable")})
    assert replayed["queries"] >= len(results) and verified["verified"] > 0


def compare_routes(scene: Scene, engines: list[Vllm], unsure: int = 0) -> None:
    """The first `unsure` turns on each route may have other ids than the engines'."""
    shares = {}
    for name, converse_by in ROUTES.items():
        empty_caches(engines)
        proxy = Proxy(scene, engines)
        questions = [f"How many jars are on the {shelf} shelf?" for shelf in ("top", "middle", "bottom")]
        stores = [f"Store {at} sells {'jars and bolts and ' * 10}nothing else." for at in range(AGENTS)]
        agents = [converse_by(Task(proxy.url, MODEL, store, questions)) for store in stores]
        turns = [next(agent) for agent in random.Random(3).sample(agents * 6, AGENTS * 6)]
        shares[name] = sum(it.delivered for it in turns) / sum(it.prompt_tokens for it in turns)
        turns = turns[unsure:]
        exact = sum(it.predicted == it.delivered for it in turns)
        print(f"{name}: {exact} of {len(turns)} exact; {shares[name]:.1%} cached", flush=True)
        assert all(it.predicted <= it.delivered for it in turns) and exact >= 0.9 * len(turns), turns
        assert sum(it["other_length"] for it in proxy.service.column("reuse").values()) <= unsure
        proxy.service.stop()
    assert all(abs(share / shares["chat"] - 1) <= 0.05 for share in shares.values()), shares


def start_pair(scene: Scene, *arguments: str, blocks: int = BLOCKS) -> list[Vllm]:
    engines = [Vllm(scene, *arguments, blocks=blocks) for _ in range(2)]
    for engine in engines:
        engine.await_health()
    return engines


def with_chats(scene: Scene) -> None:
    engines = start_pair(scene)
    compare_policies(scene, engines)
    survive_restarts(scene, engines)


def agent_options() -> list[str]:
    options = f"--served-model-name {MODEL} --enable-auto-tool-choice --tool-call-parser hermes"
    # Otherwise so small a model fills a call's arguments with white space.
    grammar = json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})
    return [*options.split(), "--structured-outputs-config", grammar]


def tool_template() -> Path:
    """The model's own template ignores tools, so it gets Qwen's, which has the same special tokens."""
    (template,) = ROOT.glob("target/python/lib/*/site-packages/trl/chat_templates/qwen2_5.jinja")
    return template


def with_agents(scene: Scene) -> None:
    folder = scene.folder / "model"
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    run(VENV / "bin/hf", "download", "--local-dir", folder, MODEL, *files)
    shutil.copy(tool_template(), folder / "chat_template.jinja")
    compare_routes(scene, start_pair(scene, str(folder), *agent_options()))


def with_own_template(scene: Scene) -> None:
    """Only the engines have the template. One tells ids by its render routes, and the other by /tokenize."""
    options = [*agent_options(), f"--chat-template={tool_template()}"]
    engines = [Vllm(scene, MODEL, *options), Vllm(scene, MODEL, *options, "--enable-scale-out")]
    for engine in engines:
        engine.await_health()
    compare_routes(scene, engines, unsure=3)


def with_images(scene: Scene) -> None:
    """Each chat begins with an image of its own, so every hit lies past one."""
    tiles = "--mm-processor-kwargs", json.dumps({"do_image_splitting": False})
    limits = "--limit-mm-per-prompt", json.dumps({"image": 1})
    engines = start_pair(scene, VISION_MODEL, f"--served-model-name={MODEL}", "--enable-scale-out", *tiles, *limits)
    proxy, results = Proxy(scene, engines, "--tokenize-timeout=20s"), []
    histories: list[Messages] = []
    for shade in range(4):
        url = "data:image/x-portable-pixmap;base64," + base64.b64encode(b"P6 8 8 255 " + bytes([shade]) * 192).decode()
        histories.append([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
    for history in histories * 3:
        history.append({"role": "user", "content": "Say what it shows, and be as brief as you can. " * 3})
        results.append(converse(proxy, history))
    report("images", results)
    assert all(it.predicted > 64 for it in results[len(histories) :]), results


def with_too_many_sessions(scene: Scene) -> None:
    engines, measured = start_pair(scene), {}
    empty_caches(engines)
    speeds = real_queue.speeds([real_queue.Client(engine.url, MODEL) for engine in engines])
    print("speeds:", *speeds, flush=True)
    for name, switch in (("default", "on"), ("no-queue", "off")):
        empty_caches(engines)
        proxy = Proxy(scene, engines, f"--queue={switch}")
        measured[name] = real_queue.play(real_queue.Client(proxy.url, MODEL))
        proxy.service.stop()
    # vLLM keeps one block for itself.
    fleet = ["--workers=2", f"--cache-tokens={(BLOCKS - 1) * BLOCK_TOKENS}", f"--step-tokens={STEP_TOKENS}"]
    real_queue.compare(measured, real_queue.simulate(scene.folder, [*fleet, *speeds]))


def with_doubled_caches(scene: Scene) -> None:
    """`simulate` gets the first run's capture, and nothing else."""
    simulated, errors = None, []
    # vLLM keeps one block for itself.
    for number, blocks in enumerate((BLOCKS, 2 * BLOCKS - 1)):
        engines, capture = start_pair(scene, blocks=blocks), scene.folder / f"{blocks}.kvcap"
        empty_caches(engines)
        proxy = Proxy(scene, engines, f"--record={capture}")
        turns = real_queue.play(real_queue.Client(proxy.url, MODEL))
        proxy.service.stop()
        for engine in engines:
            Scene.kill(engine.process)
        if simulated is None:
            print(run(BINARY, "simulate", capture), flush=True)
            simulated = json.loads(run(BINARY, "simulate", capture, "--json"))["cache_sizes"]
        measured, predicted = real_queue.hit_rate(turns), simulated[number]["policies"]["default"]["hit_rate"]
        print(f"{blocks} blocks: {len(turns)} turns, {measured:.1%} cached; simulated {predicted:.1%}", flush=True)
        errors.append(abs(measured - predicted))
    assert errors[0] <= 0.05 and errors[1] <= 0.1, errors


def with_status_page(scene: Scene) -> None:
    engines = start_pair(scene)
    proxy = Proxy(scene, engines)
    for messages in chats(4, 2):
        converse(proxy, messages)
    with open_page() as page:
        page.goto(proxy.service.url)
        findings, note = page.locator("#findings li"), page.locator("#score-note")
        expect(findings).to_have_text(["None."])
        Scene.kill(engines[0].process)
        expect(findings).to_have_text([re.compile(f"down on .*{engines[0].port} .outage.Since .*refused")])
        print("page:", findings.inner_text().replace("\n", " "), flush=True)
        expect(page.locator("#streams tr").first).to_contain_text(str(engines[0].port))
        page.get_by_role("button", name="Score").click()
        expect(note).to_contain_text("1 worker could not be scored")

        Scene.kill(engines[1].process)
        expect(findings).to_contain_text(["down on", "no_healthy_worker"])
        page.get_by_role("button", name="Score").click()
        expect(note).to_contain_text("No worker could be scored")

        engines[0].start()
        engines[0].await_health()
        expect(findings).to_have_text([re.compile(f"down on [^,]*{engines[1].port} ")])
    proxy.ask([{"role": "user", "content": "Say a word. " * 20}])
    eventually(lambda: proxy.service.column("state")[f"127.0.0.1:{engines[0].port}"], "exact")
    assert call("POST", f"{engines[0].url}/reset_prefix_cache").status == 200
    proxy.ask([{"role": "user", "content": "Say another. " * 20}])
    expected = {"outage": 2, "recovery": 1, "restart": 1, "cache_reset": 1, "events_broken": 2, "events_resumed": 1}
    eventually(lambda: {it: proxy.service.metric(f'incidents_total{{kind="{it}"}}') for it in expected}, expected)


def with_tracing(scene: Scene) -> None:
    receiver = real_tracing.Mlflow(scene)
    option = f"--otlp-traces-endpoint={receiver.traces_url}"
    engines = [Vllm(scene, MODEL, option, env=receiver.env) for _ in range(2)]
    for engine in engines:
        engine.await_health()
    proxy = Proxy(scene, engines, env=receiver.env)
    messages = next(chats(5, 1))
    converse(proxy, messages)
    messages.append({"role": "user", "content": "And on the next?"})
    with receiver.client_span() as (trace, headers):
        result = proxy.ask(messages, headers)
    receiver.check(trace, MODEL, result.delivered)


def with_named_metrics(scene: Scene) -> None:
    engines = start_pair(scene)
    proxy = Proxy(scene, engines)
    report("with named metrics", [converse(proxy, messages) for messages in chats(3, 4)])
    targets = re.findall(r'"GET (/metrics\S*) HTTP/1.1" 200', engines[0].log.read_text())
    named, whole = (call("GET", engines[0].url + it).body.decode() for it in (targets[-1], "/metrics"))
    print(f"metrics: {len(named)} bytes of {len(whole)}, and {targets.count('/metrics')} of {len(targets)} were whole")
    asked = re.findall(r"=([^&]+)", unquote(targets[-1]))

    def samples(page: str) -> set[str]:
        return {line for line in page.splitlines() if re.split("[{ ]", line)[0] in asked}

    assert len(samples(named)) >= 9 and samples(named) == samples(whole) and len(named) * 10 < len(whole)


def main() -> None:
    parts = {
        "chats": with_chats,
        "agents": with_agents,
        "template": with_own_template,
        "images": with_images,
        "metrics": with_named_metrics,
        "queue": with_too_many_sessions,
        "what-if": with_doubled_caches,
        "page": with_status_page,
        "tracing": with_tracing,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, Scene(Path(folder)) as scene:
            parts[name](scene)


if __name__ == "__main__":
    main()
