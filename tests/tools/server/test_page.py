"""The page at /, in a real browser."""

import pytest
from support import models
from support.browser import ENTER, browser
from support.reciter import reciter
from support.serving import serving

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def page():
    with browser("--window-size=1200,800") as window:
        yield window


def test_a_chat_in_which_text_stays_text(sluice, page, tmp_path):
    model = reciter(sluice, tmp_path, ["<think>", "Hm <b>.", "</think>", MARKUP, " **bold** ", "`<i>`"])
    with serving(sluice, model, "--name", MARKUP) as server:
        page.open(server.url)
        page.type("#input", MARKUP + ENTER)
        page.wait_for(".footer", "7 tokens at")
        assert (page.text(".user"), page.text("#model"), page.text(".reasoning")) == (MARKUP, MARKUP, "Hm <b>.")
        assert (page.text(".content"), page.text(".content b")) == (f"{MARKUP} bold <i>", "bold")
        assert page.evaluate("document.querySelectorAll('img, #log i').length") == 0
        page.type("#input", "more" + ENTER)
        page.wait_for(".footer", "reused")
        loaded = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert loaded and all(url.startswith(server.url + "/") for url in loaded)
        assert page.console() == []


def test_the_key_the_map_and_the_figures(sluice, page):
    with serving(sluice, models.container(sluice), "--api-key", "sesame", "--io", "buffered", "--ctx", 64) as server:
        page.open(server.url)
        page.wait_for("#state", "locked")
        page.type("#key", "sesame" + ENTER)
        page.wait_for("#shape", "2 layers × 8 experts")
        page.type("#input", "hi" + ENTER)
        page.wait_for("#speed", r"\d")
        page.wait_for("[data-tier='2']", "^16$")
        assert page.evaluate("$('map').getContext('2d').getImageData(2, 2, 1, 1).data[3]") == 255
        page.type("#input", "~" * 80 + ENTER)
        page.wait_for(".footer.failed", "context length is 64 tokens")


def test_stop_ends_the_work(sluice, page, tmp_path):
    with serving(sluice, reciter(sluice, tmp_path, ["tick ", "tock "], endless=True), "--kernels", "plain") as server:
        page.open(server.url)
        page.type("#input", "go" + ENTER)
        page.wait_for(".content", "tick tock")
        page.click("#send")
        page.wait_for(".footer", "Stopped")
        server.wait_for(requests_running=0, requests_abandoned_total=1)
