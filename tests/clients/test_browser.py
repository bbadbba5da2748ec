"""The playground and `EventSource` in a real Chromium. TOKENWIRE_SCREENSHOTS names a folder for pictures."""

import os
import shutil
import subprocess

import pytest

from tests.support.scripted import HANG, chain, chained, paced
from tests.support.servers import eventually

pytestmark = pytest.mark.tools

EOS = 1


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    pages, problems = [], []

    def open_page(server, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def wait_for_status(page, text):
    page.locator("#status", has_text=text).wait_for(timeout=60_000)


def test_a_split_character_is_grouped_and_markup_stays_text(visit, gateway, engine, ids):
    text = "철<img src=x onerror=alert(1)>"
    engine.script = [*ids(text), EOS]
    page = visit(gateway)
    page.fill("#max-tokens", "100")
    page.focus("#prompt")
    page.keyboard.press("Control+Enter")
    wait_for_status(page, "ended: stop")
    assert page.text_content("#text") == text
    assert page.locator("img").count() == 0
    group = page.locator(".joined")
    assert group.get_attribute("data-text") == "철"
    assert group.locator(".id").all_text_contents() == list(map(str, ids("철")))

    page.focus(".chip")
    page.keyboard.press("ArrowRight")
    assert page.text_content("#detail") == f"id {ids('철')[1]}, bytes b2, probability 60.65%"


def test_ids_fields_and_the_curl_line(visit, gateway, engine):
    page = visit(gateway)
    page.fill("#prompt", 'it\'s $(a) "b"')
    page.uncheck("[value=logprobs]")
    page.click("#send")
    wait_for_status(page, "ended")
    sent = engine.last
    subprocess.run(["sh", "-c", page.text_content("#curl")], check=True, capture_output=True)
    assert len(engine.requests) == 2 and engine.last | {"request_id": ""} == sent | {
        "request_id": ""
    }

    page.check("[value=ids]")
    page.fill("#prompt", "[5, 6]")
    page.click("#send")
    eventually(lambda: page.wait_for_timeout(20) or engine.last["token_ids"] == [5, 6])


def test_chat_stop_and_key(visit, new_engine, new_gateway, ids, toy):
    engine = new_engine()
    engine.script = [*ids("<think>hm</think>up"), EOS]
    page = visit(new_gateway([engine], "--api-key", "k"))
    page.check("[value=chat]")
    page.click("#send")
    wait_for_status(page, "failed")
    assert "valid key" in page.text_content("#error")
    page.fill("#key", "k")
    page.click("#send")
    wait_for_status(page, "ended")
    assert (page.text_content("#reasoning"), page.text_content("#text")) == ("hm", "up")

    engine.script = [7, HANG]
    page.fill("#prompt", "down")
    page.click("#send")
    page.locator(".chip").first.wait_for()
    assert "assistant\nup" in toy.decode(engine.last["token_ids"])
    page.click("#stop")
    wait_for_status(page, "stopped")
    eventually(lambda: engine.running == 0)


def test_event_source_follows_a_resumable_stream(visit, new_engine, new_gateway):
    engine = new_engine()
    engine.script = lambda body: paced(chained(body), 0.02)
    page = visit(new_gateway([engine], "--api-key", "k"))
    got = page.evaluate("""async () => {
        const body = JSON.stringify({prompt: [5], max_tokens: 20, resumable: true});
        const first = await fetch("/v1/generate", {method: "POST", body, headers: {authorization: "Bearer k"}});
        await first.body.cancel();
        const source = new EventSource(first.headers.get("location")), ids = [];
        source.onmessage = (event) => ids.push(...JSON.parse(event.data).token_ids);
        // It reconnects after the end, and the 204 closes it for good.
        await new Promise((done) => (source.onerror = () => source.readyState === source.CLOSED && done()));
        return ids;
    }""")
    assert got == chain([5], 20)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1180), ("dark", 1180), ("dark", 375)])
def test_the_real_model_fits_the_screen(visit, local, scheme, width):
    page = visit(local, color_scheme=scheme, viewport={"width": width, "height": 640})
    page.click("#send")
    wait_for_status(page, "ended")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.text_content("#first").endswith(" ms") and float(page.text_content("#rate")) > 0
    if folder := os.getenv("TOKENWIRE_SCREENSHOTS"):
        page.focus(".chip")
        page.screenshot(path=f"{folder}/{scheme}-{width}.png", full_page=True)
