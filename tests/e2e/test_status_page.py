"""The status page in real Chromium."""

import re
from contextlib import closing
from urllib.parse import quote

from playwright.sync_api import expect

from browser import check_on_a_phone
from engine import Engine, prompt
from harness import BINARY, Kvatlas, begin, eventually, free_port

MARKUP = "<img src=x onerror=alert(1)><b>"


def tile(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def score(page, kind, text):
    page.locator("#kind").select_option(kind)
    page.get_by_label("Prompt").fill(text)
    page.get_by_role("button", name="Score").click()
    return page.locator("#score-note")


def deliver(service, tokens, hit, times):
    for _ in range(times):
        lease = service.call("POST", "/v1/route", {"model": "m", "token_ids": tokens}).json()["lease"]
        service.call("DELETE", f"/v1/leases/{lease}?cached_tokens={hit}")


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
    expect(page.locator("#streams tr").last.locator("td")).to_contain_text([MARKUP, "0", "m", "exact", "healthy", "64"])
    expect(page.locator("#findings")).to_contain_text(f"nobody_bound on {MARKUP}2")
    page.get_by_label("Filter").fill("connecting")
    expect(page.locator("#streams tr")).to_have_count(1)

    page.locator("#model").select_option("m")
    for kind, text, note in (
        ("messages", "Hello", "The text was not scored, since its token ids are not known."),
        ("token_ids", "1, -2", "whole numbers"),
        ("token_ids", "7 7", "No worker has any"),
        ("token_ids", "4294967296", "whole numbers up to 4,294,967,295"),
        ("token_ids", str(tokens), "65 tokens"),
    ):
        expect(score(page, kind, text)).to_contain_text(note)
    expect(page.locator("#scores td")).to_contain_text([MARKUP, "64", "exact"])
    assert page.locator("img, b").count() == 0

    page.route("**/v1/score", lambda route: route.fulfill(status=502, body="<html>Bad Gateway"))
    expect(score(page, "token_ids", "1")).to_have_text("The answer, with the status 502, is not kvatlas's.")


def test_of_200_workers_the_ill_one_comes_first_and_a_stale_page_says_so_at_its_end(scene, page):
    well, ill, service, tokens = Engine(scene), Engine(scene), Kvatlas(scene), prompt(1, 3)
    for name, engine in [*((f"w{number:03}", well) for number in range(199)), ("x", ill)]:
        service.call("PUT", f"/v1/workers/{name}", {"model": "m", "events": engine.events, "url": engine.url})
    page.goto(service.url)
    expect(tile(page, "Healthy workers")).to_have_text("200 of 200")
    ill.health_status = 503
    findings = page.locator("#findings li")
    expect(findings).to_contain_text(["unhealthy on x (outage)Since ", "no_replay on 199 workers"])
    expect(findings).to_have_count(2)
    expect(page.locator("#standing")).to_contain_text("1 outage")
    expect(tile(page, "Healthy workers")).to_have_text("199 of 200")
    expect(page.locator("#streams td").first).to_have_text("x")

    well.serve(tokens)
    eventually(lambda: len(service.scores(tokens)), 199)
    findings.first.scroll_into_view_if_needed()
    place = "it => [it.offsetTop, document.body.scrollHeight]"
    top, height = findings.first.evaluate(place)
    expect(score(page, "token_ids", str(tokens))).to_contain_text("49 tokens")
    expect(page.locator("#scores tr")).to_have_count(199)
    assert findings.first.evaluate(place)[0] == top and findings.first.evaluate(place)[1] < height + 300

    page.get_by_text("What the terms mean").scroll_into_view_if_needed()
    service.process.kill()
    expect(page.locator("#stale")).to_contain_text(re.compile(r"out of date since \d+:\d\d:\d\d.*does not answer\."))
    expect(page.locator("#stale")).to_be_in_viewport()
    expect(page.locator("h1")).not_to_be_in_viewport()


def test_tiles_and_findings_follow_the_present_and_a_bar_is_a_share_of_the_capacity(scene, page):
    engine, service, tokens = Engine(scene), Kvatlas(scene), prompt(1, 3)
    engine.blocks = 30
    service.call("PUT", "/v1/workers/a", {"url": engine.url})
    eventually(lambda: service.column("state"), {"a": "idle"})
    engine.serve(tokens)
    eventually(lambda: service.scores(tokens), {"a": 48})
    page.goto(service.url)
    expect(page.locator("#streams td", has=page.locator("meter"))).to_have_text("10.0%")
    for hit, times, share, finding in ((48, 1000, "98.0%", "None."), (0, 200, "0.0%", "hits_not_delivered on a")):
        deliver(service, tokens, hit, times)
        expect(tile(page, "Recent delivered hits")).to_have_text(share)
        expect(page.locator("#findings")).to_contain_text(finding)
    deliver(service, tokens, 48, 200)
    expect(page.locator("#findings")).to_have_text("None.")

    engine.close()
    expect(page.locator("#findings")).to_contain_text("down on a")
    expect(score(page, "token_ids", str(tokens))).to_contain_text("No worker could be scored")
    expect(page.locator("#standing .good")).to_have_count(0)
    check_on_a_phone(page)


def test_the_demo_points_to_a_page_that_scores_at_the_first_try_and_gives_its_values(scene, page):
    scene.start(BINARY, "demo")
    eventually(lambda: "curl" in scene.logs[0].read_text())
    page.goto(re.search(r"status page at (\S+)", scene.logs[0].read_text())[1])
    expect(page.locator("#streams tr")).to_have_count(4)
    page.get_by_label("Prompt").fill("Is anybody there?")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#scores tr").first.locator("td")).to_contain_text(["engine-", "0", "32"])

    expect(page.locator("#chart .delivered")).to_have_attribute("d", re.compile("M.*L.*L"))
    lines, figures = page.evaluate(
        """["#chart .predicted, #chart .delivered", "#figures dd"].map((selector) =>
            [...document.querySelectorAll(selector)].map((it) => it.getAttribute("d") ?? it.textContent))"""
    )
    assert lines[0] == lines[1] and figures[3] == figures[4] and figures[3].endswith("%")
    values = page.locator("#chart-values")
    expect(values).to_have_text(re.compile(r"predicted ([\d.]+%) delivered \1 at \d"))
    for _ in range(60):
        page.locator("#plot").press("ArrowLeft")
    expect(values).to_have_text(f"predicted – delivered – at {page.locator('#chart text').nth(3).text_content()}")
    page.get_by_text("What the terms mean").press("Enter")
    expect(page.locator("#terms")).to_be_visible()
    check_on_a_phone(page)
