"""The callback for LiteLLM, in the real package's router."""

import asyncio
import json
import os

# Otherwise importing it fetches prices from the internet.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import kvatlas
import litellm
import pytest
from kvatlas.litellm import PrefixRouting
from litellm.integrations.custom_logger import CustomLogger

from engine import Engine
from harness import PATIENCE, eventually

TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}{{ tone }}"
TEXT = "word " * 200
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "look", "strict": True, "parameters": SCHEMA}}]


@pytest.fixture
def routing(scene, monkeypatch):
    vocabulary = {chr(code): code for code in range(33, 127)} | {"Ġ": 32}
    steps = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    scene.write("tokenizer.json", json.dumps({"model": model, "pre_tokenizer": steps, "added_tokens": []}))
    scene.write("chat_template.jinja", TEMPLATE)
    settings = {"tokenizer": [f"m={scene.folder}"], "tokenize_timeout": PATIENCE, "record": scene.folder / "capture"}
    routing = PrefixRouting(**settings)
    for name in ("callbacks", "_async_success_callback", "_async_failure_callback"):
        monkeypatch.setattr(litellm, name, [routing] if name == "callbacks" else [])
    with routing.router:
        yield routing


def router_of(*engines, others=(), **options):
    ours = [{"model": "hosted_vllm/m", "api_base": f"{it.url}/v1"} for it in engines]
    return litellm.Router([{"model_name": "chat", "litellm_params": it} for it in (*ours, *others)], **options)


def totals(routing, group, field):
    return sum(row[group][field] for row in routing.router.workers())


async def soon(observe, expected):
    await asyncio.to_thread(eventually, observe, expected)


def test_each_text_goes_where_it_is_cached_and_its_hit_is_compared(scene, routing):
    engines = [Engine(scene) for _ in range(3)]
    texts = [f"{number} {TEXT}" for number in range(3)]
    for engine, text in zip(engines, texts):
        engine.tokenize = lambda request: list(request["prompt"].encode())
        engine.serve(list(text.encode()))
    router = router_of(*engines)

    async def scenario():
        for stream in (False, True, False):
            for text in texts:
                answer = await router.atext_completion(model="chat", prompt=text, stream=stream)
                assert not stream or [it async for it in answer]
                await soon(lambda: totals(routing, "load", "leases"), 0)

    asyncio.run(scenario())
    assert [[json.loads(it.body)["prompt"] for it in engine.seen] for engine in engines] == [[it] * 3 for it in texts]
    assert totals(routing, "reuse", "exact") == 9


def test_a_chat_is_scored_as_litellm_rewrites_it(scene, routing):
    engine, messages = Engine(scene), [{"role": "user", "content": "Why?"}]
    engine.refuses_with, router = 400, router_of(engine, num_retries=0)
    reply = {"role": "assistant", "content": [{"type": "text", "text": "So."}]}
    more = {"chat_template_kwargs": {"tone": "dry"}, "extra_body": {"cache_salt": "s"}, "litellm_metadata": {"a": 1}}
    tools = [{"name": "look", "input_schema": SCHEMA}]

    async def scenario():
        for call in (
            router.acompletion(model="chat", messages=[*messages, reply, *messages], tools=TOOLS, **more),
            router.aanthropic_messages(model="chat", system="Be brief.", messages=messages, tools=tools, max_tokens=9),
            router.aresponses(model="chat", instructions="Be brief.", input="Why?"),
        ):
            with pytest.raises(Exception, match="BadRequest"):
                await call
            sent = json.loads(engine.seen[-1].body)
            routing.router.score("m", request=sent, **({"route": "/v1/responses"} if "input" in sent else {}))
            assert totals(routing, "load", "leases") == 0 and "kvatlas" not in str(sent)

    asyncio.run(scenario())
    routing.router.close()
    queries = [it for it in kvatlas.read_capture(scene.folder / "capture") if it["type"] == "query"]
    texts = [(bytes(it["token_ids"]).decode(), it.get("cache_salt")) for it in queries]
    assert texts[0::2] == texts[1::2] and len(texts) == 6
    assert "look" in texts[0][0] and texts[0][0].endswith("dry") and texts[0][1] == "s" and "brief" in texts[2][0]


def test_a_retry_goes_elsewhere_and_a_cancelled_call_is_no_load(scene, routing):
    ill, well, tokens = Engine(scene), Engine(scene), list(TEXT.encode())
    ill.serve(tokens)
    ill.refuses_with, router = 500, router_of(ill, well, num_retries=1)

    async def scenario():
        await router.atext_completion(model="chat", prompt=TEXT)
        assert (len(ill.seen), len(well.seen)) == (1, 1)
        ill.refuses_with = 0
        await soon(lambda: totals(routing, "load", "leases"), 0)
        held = asyncio.create_task(router.atext_completion(model="chat", prompt=TEXT, extra_headers={"x-hold": "1"}))
        await soon(lambda: ill.running + well.running, 1)
        assert totals(routing, "load", "leases") == 1
        held.cancel()
        await soon(lambda: totals(routing, "load", "leases"), 0)

    asyncio.run(scenario())


def test_calls_that_share_metadata_are_not_logged_or_time_out_leave_no_load(scene, routing):
    router, metadata = router_of(Engine(scene), Engine(scene)), {"team": "a"}

    def ask(**more):
        return router.atext_completion(model="chat", prompt=TEXT, **more)

    async def scenario():
        await ask()
        await asyncio.gather(*(ask(metadata=metadata) for _ in range(8)))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.5):
                await ask(extra_headers={"x-hold": "1"})
        await ask(**{"no-log": True})
        await soon(lambda: totals(routing, "load", "leases"), 0)

    asyncio.run(scenario())


def test_litellms_other_filters_choose_first(scene, routing):
    holder, allowed = Engine(scene), Engine(scene)
    holder.serve(list(TEXT.encode()))

    class Budget(CustomLogger):
        async def async_filter_deployments(self, model, healthy_deployments, *_, **__):
            return [it for it in healthy_deployments if allowed.url in it["litellm_params"]["api_base"]]

    litellm.callbacks.append(Budget())
    router = router_of(holder, allowed, num_retries=0)

    async def scenario():
        for _ in range(3):
            await router.atext_completion(model="chat", prompt=TEXT)

    asyncio.run(scenario())
    assert len(allowed.seen) == 3 and [it["name"] for it in routing.router.workers()] == [allowed.url]


def test_the_rank_that_has_the_prompt_is_named(scene, routing):
    engine, second, tokens = Engine(scene), Engine(scene), list(TEXT.encode())
    sources = {rank: json.loads(it.describe("/kv_event_sources"))["0"] for rank, it in enumerate((engine, second))}
    describe, second.rank = engine.describe, 1
    engine.describe = lambda path: json.dumps(sources) if path == "/kv_event_sources" else describe(path)
    second.serve(tokens)
    asyncio.run(router_of(engine).atext_completion(model="chat", prompt=TEXT))
    assert engine.seen[-1].headers["x-data-parallel-rank"] == "1"


def test_litellm_chooses_where_kvatlas_cannot(scene, routing, caplog):
    engine, other = Engine(scene), Engine(scene)

    async def scenario():
        for unlike in ({"model": "text-completion-openai/m", "api_key": "k"}, {"model": "hosted_vllm/m", "order": 2}):
            mixed = router_of(engine, others=[{**unlike, "api_base": other.url}])
            await mixed.atext_completion(model="chat", prompt="a secret")
        assert routing.router.workers() == []
        engine.hangs_up_on_get = True
        await router_of(engine).atext_completion(model="chat", prompt="a secret")

    asyncio.run(scenario())
    assert len(engine.seen) + len(other.seen) == 3
    assert "by itself" in caplog.text and "secret" not in caplog.text
