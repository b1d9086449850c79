"""The Python package, before engines that publish over real libzmq."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import kvatlas
import numpy
import pytest

from engine import Engine, prompt
from harness import ROOT, eventually, free_port, run

TOKENS = prompt(1, 64)


@pytest.fixture
def engines(scene):
    engines = [Engine(scene), Engine(scene)]
    engines[1].serve(TOKENS)
    return engines


@pytest.fixture
def router(engines):
    with kvatlas.Router(workers=[it.url for it in engines]) as router:
        yield router


def leases(router):
    return sum(row["load"]["leases"] for row in router.workers())


def test_it_scores_at_once_and_takes_ids_from_lists_and_arrays(engines, router):
    (score,) = router.score("m", token_ids=TOKENS)
    assert (score.worker, score.cached_tokens, score.state) == (engines[1].address, 1024, "exact")
    assert dict(score)["cached_tokens"] == 1024 and "cached_tokens=1024" in repr(score)
    arrays = [numpy.array(TOKENS, kind) for kind in ("int64", "int32", "uint32", "uint16", "uint64", ">i4", ">i8")]
    for ids in (tuple(TOKENS), range(1, 1026), numpy.repeat(TOKENS, 2)[::2], list(arrays[0]), *arrays):
        assert router.score("m", ids) == [score]
    assert router.score("m", TOKENS, cache_salt="s") == router.score("m", TOKENS, workers=[engines[0].address]) == []
    assert router.score("m", request={"prompt": TOKENS}, workers=[engines[1].url]) == [score]
    for field in ("extra_key", "cache_salt", "prompt_logprobs", "truncate_prompt_tokens"):
        assert router.score("m", request={"prompt": TOKENS, field: 1 if "prompt" in field else "a"}) == []
    for wrong in ([-1], [2**32], [1.5], numpy.array([TOKENS]), numpy.array([-1]), numpy.array([1.0]), 7):
        with pytest.raises(ValueError, match="one row of whole numbers"):
            router.score("m", wrong)
    for given, words in (
        ({"token_ids": "text"}, "as `prompt`"),
        ({}, "exactly one"),
        ({"tokens": [1]}, "no argument 'tokens'"),
    ):
        with pytest.raises(TypeError, match=words):
            router.score("m", **given)
    with pytest.raises(kvatlas.UnknownModelError, match="other"):
        router.score("other", TOKENS)


def test_a_route_is_load_until_its_block_ends_and_its_hit_is_compared(engines, router):
    with router.route("m", token_ids=TOKENS) as route:
        assert (route.worker, route.url, route.cached_tokens) == (engines[1].address, engines[1].url, 1024)
        route.first_token()
        route.report_usage(prompt_tokens=1025, cached_tokens=1024)
        assert leases(router) == 1
    with pytest.raises(ZeroDivisionError), router.route("m", TOKENS):
        raise ZeroDivisionError
    router.route("m", TOKENS)
    assert leases(router) == 0 and sum(row["reuse"]["exact"] for row in router.workers()) == 1

    assert router.findings() == []
    for engine in engines:
        engine.close()
    eventually(lambda: [it["code"] for it in router.findings()], ["down", "down", "no_healthy_worker"])
    with pytest.raises(kvatlas.UnavailableError):
        router.route("m", TOKENS)


def test_a_chat_is_scored_by_its_tokens_or_else_stays_on_its_worker(scene, engines):
    chat = [{"role": "user", "content": "Why? " * 400}]
    with kvatlas.Router([it.url for it in engines], tokenizer=[f"m={scene.folder}"]) as router:
        routes = [router.route("m", messages=[*chat, *chat[:turn]]) for turn in (0, 1)]
        assert routes[0].worker == routes[1].worker and routes[0].fallback
    settings = {"tokenizer": ["m=HuggingFaceTB/SmolLM2-135M-Instruct"], "tokenize_timeout": 50}
    with kvatlas.Router([engines[0].url], **settings, record=scene.folder / "ids") as router:
        assert router.score("m", messages=chat) == []
    (query,) = (it for it in kvatlas.read_capture(scene.folder / "ids") if it["type"] == "query")
    engines[0].serve(query["token_ids"])
    with kvatlas.Router([engines[0].url], **settings) as router:
        assert router.score("m", request={"messages": chat, "temperature": 0})[0].cached_tokens > 700


def test_a_request_waits_without_the_interpreters_lock_and_closing_ends_the_wait(engines):
    router = kvatlas.Router([engines[0].url])
    with ThreadPoolExecutor(1) as pool:
        first = router.route("m", prompt(1, 600), stream=True)
        with pytest.raises(kvatlas.OverloadedError):
            router.route("m", prompt(50_000, 600), wait=0.05)
        # It must be more than a step at the speed that the first one shows.
        second = pool.submit(router.route, "m", prompt(500_000, 6000), wait=60, stream=True)
        with pytest.raises(TimeoutError):
            second.result(0.3)
        first.first_token()
        assert second.result(60).worker == first.worker
        third = pool.submit(router.route, "m", prompt(90_000, 600), wait=60)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            router.route("m", prompt(130_000, 600), wait=60)
        router.close()
        with pytest.raises(RuntimeError, match="closed"):
            third.result(60)


def test_the_same_works_with_asyncio_and_a_cancelled_request_leaves_the_queue(engines, router):
    only = [engines[0].address]

    async def hold(first):
        async with router.route_async("m", prompt(first, 600), workers=only, wait=60, stream=True) as route:
            return route.worker

    async def scenario():
        assert [it.cached_tokens for it in await router.score_async("m", TOKENS)] == [1024]
        (await asyncio.create_task(router.route_async("m", TOKENS))).release()
        with pytest.raises(kvatlas.UnknownModelError):
            await router.score_async("other", TOKENS)
        async with router.route_async("m", prompt(10_000, 600), workers=only, stream=True):
            leaving, staying = (asyncio.create_task(hold(first)) for first in (50_000, 90_000))
            assert not (await asyncio.wait([leaving, staying], timeout=0.3))[0]
            leaving.cancel()
        assert [await staying] == only

    asyncio.run(scenario())
    eventually(lambda: leases(router), 0)


def test_settings_are_those_of_the_configuration_file(scene, engines):
    table = {"name": "a", "model": "m", "events": engines[1].events, "replay": engines[1].replay}
    settings = {"policy": "round-robin", "queue": False, "memory_limit": "64MiB", "lease_timeout": timedelta(minutes=1)}
    with kvatlas.Router([table], **settings, forget_after="1m", load_interval=0.25, record=None) as router:
        router.register("b", url=engines[0].url)
        router.register("dead", url=f"http://127.0.0.1:{free_port()}")
        assert router.wait_for_workers(60) and router.remove("dead") and not router.remove("dead")
        assert [it.worker for it in router.score("m", TOKENS)] == ["a"]
        assert {router.route("m", TOKENS).worker for _ in range(2)} == {"a", "b"}
        if (child := os.fork()) == 0:
            try:
                router.score("m", TOKENS)
            except RuntimeError as error:
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    for wrong, words in (
        ({"polcy": "default"}, 'no setting "polcy"'),
        ({"policy": "best"}, "`policy`: invalid value 'best'"),
        ({"queue_timeout": -1}, "`queue_timeout`"),
        ({"proxy_listen": "127.0.0.1:0"}, "a setting of kvatlas serve"),
        ({"workers": ["engine-0:8000"]}, "must start with http://"),
    ):
        with pytest.raises(ValueError, match=words):
            kvatlas.Router(**wrong)


def test_a_capture_is_read_as_inspect_prints_it(scene):
    capture = ROOT / "fixtures/captures/v1.kvcap"
    printed = run(sys.executable, "-m", "kvatlas", "inspect", "--events", capture)
    assert list(kvatlas.read_capture(capture)) == [json.loads(line) for line in printed.splitlines()] != []
    with pytest.raises(ValueError, match="cannot read .*missing"):
        next(kvatlas.read_capture(scene.folder / "missing"))


def test_the_command_runs_the_demo_and_serves_from_a_file(scene, engines):
    command = sys.executable, "-m", "kvatlas"
    assert "1600 of 1600" in run(*command, "demo", "--once")
    assert subprocess.run([*command, "doctor", "nothing"], capture_output=True, check=False).returncode == 2
    config = scene.write("config.toml", f'worker = ["{engines[0].url}"]')
    service = scene.start(*command, "serve", "--listen=127.0.0.1:0", "--config", config)
    eventually(lambda: "the stream is connected" in scene.logs[-1].read_text())
    service.send_signal(signal.SIGINT)
    assert service.wait() == 0


def test_the_stubs_describe_the_module(scene):
    assert scene.start(sys.executable, "-m", "mypy.stubtest", "kvatlas._native").wait() == 0
