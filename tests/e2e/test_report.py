"""A simulation's report in real Chromium."""

from playwright.sync_api import expect

from browser import PHONE_WIDTH, check_on_a_phone
from harness import BINARY, run


def test_it_opens_with_its_answer_and_can_be_read_on_a_phone(scene, page):
    report = scene.folder / "report.html"
    fleet = "--workers=1,2", "--cache-tokens=100k,400k", "--policy=default,round-robin,llm-d-thunder-agent"
    run(BINARY, "simulate", "--workload=agents", "--users=40,80", "--duration=10m", *fleet, "--report", report)
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 760})
    page.goto(report.as_uri())
    expect(page.locator("#answer p").first).to_contain_text("meets the target for 80 users")
    expect(page.locator("#answer p").first).to_be_in_viewport(ratio=1)
    expect(page.locator("tr.overloaded.baseline").first).to_contain_text("llm-d-thunder-agent")
    expect(page.get_by_role("img", name="Mean TTFT, by the")).to_have_count(3)
    check_on_a_phone(page)
