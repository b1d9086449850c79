"""The status page in real Chromium."""

import os
import re
import shutil
from contextlib import closing
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from engine import Engine, prompt
from harness import BINARY, PATIENCE, Kvatlas, begin, eventually, free_port

MARKUP = "<img src=x onerror=alert(1)><b>"


@pytest.fixture
def page():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page(viewport={"width": 1200, "height": 760})
        complaints, hosts = [], set()
        page.on("pageerror", complaints.append)
        page.on("console", lambda it: "Failed to load resource" in it.text or complaints.append(it.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert complaints == [] and len(hosts) == 1


def test_it_shows_who_waits_and_why(scene, page):
    engine, service = Engine(scene), Kvatlas(scene)
    service.call("PUT", "/v1/workers/a", {"url": engine.url})
    eventually(lambda: service.column("health"), {"a": "healthy"})
    request = {"model": "m", "token_ids": prompt(1, 600), "tenant": MARKUP, "wait": 60}
    assert service.call("POST", "/v1/route", request).status == 200
    page.goto(service.url)
    expect(page.locator("#waiting-note")).to_have_text("No request is waiting.")
    with closing(begin("POST", f"{service.url}/v1/route", request)):
        expect(page.locator("#waiting td")).to_contain_text(["m", MARKUP, "0", "1", " s", "a full step of prefill"])
        expect(page.locator("#saturation")).to_contain_text("% saturated")


def test_it_asks_for_the_token_scores_a_prompt_and_shows_names_as_text(scene, page):
    engine, service, tokens = (
        Engine(scene),
        Kvatlas(scene, f"--tokenizer=m={scene.folder}", token="secret"),
        prompt(1, 4),
    )
    service.call("PUT", f"/v1/workers/{quote(MARKUP)}", {"url": engine.url})
    service.call("PUT", f"/v1/workers/{quote(MARKUP)}2", {"model": MARKUP, "events": f"tcp://127.0.0.1:{free_port()}"})
    eventually(lambda: service.column("state")[MARKUP], "idle")
    engine.serve(tokens)

    page.goto(service.url)
    for token, outcome in (("wrong", page.get_by_text("refuses that token")), ("secret", page.locator("#streams"))):
        expect(page.locator("#status")).to_be_hidden()
        page.get_by_label("Bearer token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(outcome).to_be_visible()
    page.reload()
    expect(page.locator("#streams tr").first.locator("td")).to_contain_text(
        [MARKUP, "0", "m", "exact", "healthy", "64"]
    )
    expect(page.locator("#findings")).to_contain_text(f"nobody_bound on {MARKUP}2")
    page.get_by_label("Filter").fill("connecting")
    expect(page.locator("#streams tr")).to_have_count(1)

    page.locator("#model").select_option("m")
    for kind, text, note in (
        ("messages", "Hello", "Only 0 tokens are known"),
        ("token_ids", "1, -2", "whole numbers"),
        ("token_ids", "7 7", "No worker has any"),
        ("token_ids", str(tokens), "65 tokens"),
    ):
        page.locator("#kind").select_option(kind)
        page.get_by_label("Prompt").fill(text)
        page.get_by_role("button", name="Score").click()
        expect(page.locator("#score-note")).to_contain_text(note)
    expect(page.locator("#scores td")).to_contain_text([MARKUP, "64", "exact"])
    assert page.locator("img, b").count() == 0

    service.process.kill()
    expect(page.locator("#standing")).to_contain_text("out of date")


def test_the_demo_points_to_a_page_with_predicted_and_delivered_hits(scene, page):
    scene.start(BINARY, "demo")
    eventually(lambda: "curl" in scene.logs[0].read_text())
    page.goto(re.search(r"status page at (\S+)", scene.logs[0].read_text())[1])
    expect(page.locator("#streams tr")).to_have_count(4)
    expect(page.locator("#chart .delivered")).to_have_attribute("d", re.compile("M.*L"))
    lines, figures = page.evaluate(
        """["#chart .predicted, #chart .delivered", "dd"].map((selector) =>
            [...document.querySelectorAll(selector)].map((it) => it.getAttribute("d") ?? it.textContent))"""
    )
    assert lines[0] == lines[1] and figures[2] == figures[3] and figures[2].endswith("%")
