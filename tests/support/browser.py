"""Drives the gateway's pages in a real Chromium that can reach nothing but loopback."""

import contextlib
import shutil

TIMEOUT_MS = 180_000  # Swagger UI takes seconds of CPU to show the reference.
LAN_NAME = "gateway.test"  # Also leads to loopback, but a browser does not take it as secure.
PHONE = {"viewport": {"width": 375, "height": 640}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    hosts = f"MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        # The shell is the same engine, but draws no toolbar, which takes seconds for each page.
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium-headless-shell") or shutil.which("chromium"),
            args=[f"--host-resolver-rules={hosts}", "--no-proxy-server"],
        )


@contextlib.contextmanager
def checked_page(browser, origin, **options):
    """Fails if the page throws, breaks its content security policy, or asks another host."""
    problems = []
    page = browser.new_page(**options)
    page.set_default_timeout(TIMEOUT_MS)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))  # fmt: skip
    page.on("request", lambda r: r.url.removeprefix("blob:").startswith(f"{origin}/") or problems.append(r.url))  # fmt: skip
    with contextlib.closing(page):
        yield page
    assert not problems, problems


def wait_for(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()


def send(page, prompt=None, until="ended"):
    """Presses Generate, and waits for a status."""
    if prompt is not None:
        page.fill("#prompt", prompt)
    page.click("#send")
    wait_for(page, "#status", until)


def stream_back(page, *fields):
    for box in page.locator("[name=fields]").all():
        box.set_checked(box.get_attribute("value") in fields)


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"] + 1


def is_scrolled_to_end(page, selector):
    """Also false if there is nothing to scroll."""
    return page.locator(selector).evaluate(
        "box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 2"
    )
