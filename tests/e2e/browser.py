"""Real Chromium, on a page that must raise no error and load nothing from elsewhere."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, expect, sync_playwright

from harness import PATIENCE

PHONE_WIDTH = 390
# The texts that are too small, cut off, or outside the screen and any box that scrolls.
UNREADABLE = """() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
  while (texts.nextNode()) {
    const [text, range] = [texts.currentNode, document.createRange()];
    range.selectNode(text);
    const [box, owner] = [range.getBoundingClientRect(), text.parentElement];
    if (!text.data.trim() || !box.width || !owner.checkVisibility()) continue;
    const scale = owner.getScreenCTM?.().d ?? 1;
    const isSmall = parseFloat(getComputedStyle(owner).fontSize) * scale < 12;
    const isOutside = !owner.closest(".scrolls") && (box.left < 0 || box.right > innerWidth);
    const frame = owner.closest("svg");
    const isCut = frame && getComputedStyle(frame).overflow !== "visible";
    if (isSmall || isOutside || isCut) found.push(text.data);
  }
  return document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways", ...found] : found;
}"""


@contextmanager
def open_page() -> Iterator[Page]:
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page(viewport={"width": 1200, "height": 760})
        complaints: list[object] = []
        hosts: set[str] = set()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda it: None if "Failed to load resource" in it.text else complaints.append(it.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert complaints == [] and len(hosts) == 1, (complaints, hosts)


def check_on_a_phone(page: Page) -> None:
    """All text can be read, and the Tab and arrow keys reach the end of every table."""
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 760})
    unreadable = page.evaluate(UNREADABLE)
    assert unreadable == [], unreadable
    tables = [it for it in page.locator(".scrolls").all() if it.evaluate("it => it.scrollWidth > it.clientWidth")]
    assert tables
    for table in tables:
        for _ in range(30):
            if table.evaluate("it => it === document.activeElement"):
                break
            page.keyboard.press("Tab")
        expect(table).to_be_focused()
        page.keyboard.press("ArrowRight")
        expect(table).not_to_have_js_property("scrollLeft", 0)
