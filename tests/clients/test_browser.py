"""The pages and `EventSource` in a real Chromium. TOKENWIRE_SCREENSHOTS names a folder for pictures."""

import json
import os
import shlex
import subprocess
import threading

import pytest

from harness.scripted import ERROR, HANG, ScriptedVllm, chain, chained, paced
from harness.servers import eventually, tokenwire
from tests.support.browser import (
    LAN_NAME,
    PHONE,
    checked_page,
    chromium,
    is_on_screen,
    is_scrolled_to_end,
    send,
    stream_back,
    wait_for,
)

pytestmark = pytest.mark.tools

EOS = 1


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def keyed(toy_folder, toy):
    """A gateway whose key is "k"."""
    with ScriptedVllm(toy_folder, toy) as engine:
        with tokenwire("--upstream", engine.url, "--api-key", "k") as gateway:
            yield gateway.ready()


@pytest.fixture
def visit(browser, stack):
    def open_page(server, path="/", host="127.0.0.1", **options):
        origin = f"http://{host}:{server.port}"
        page = stack.enter_context(checked_page(browser, origin, **options))
        page.goto(origin + path)
        return page

    return open_page


@pytest.fixture
def page(gateway, visit):
    return visit(gateway)


@pytest.fixture
def chat(page):
    page.check("[value=chat]")
    return page


def history(page):
    return page.locator("#messages li").all_text_contents()


def notes(page):
    return page.locator("#messages [data-note]").evaluate_all(
        "all => all.map(li => li.dataset.note)"
    )


def frames(page):
    return [
        (frame.get_attribute("data-text"), list(map(int, frame.locator(".id").all_text_contents())))
        for frame in page.locator(".joined").all()
    ]


def curl_body(page):
    return json.loads(shlex.split(page.text_content("#curl"))[-1])


def messages_sent(page, prompt):
    with page.expect_request("**/chat/completions") as request:
        send(page, prompt)
    return [message["content"] for message in request.value.post_data_json["messages"]]


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.className")


def run_the_example(page, route="/v1/generate"):
    page.click(f"[data-path='{route}']")
    page.click(".execute")
    wait_for(page, ".live-responses-table .response .response-col_status", "200")
    return page.text_content(".live-responses-table .response .highlight-code")


# The API reference


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desktop", "phone"])
def test_the_reference_runs_its_example(gateway, engine, visit, ids, options):
    engine.script = [*ids("Hello"), EOS]
    page = visit(gateway, **options)
    page.click("text=API reference")
    reply = run_the_example(page)
    assert '"text":"Hello"' in reply and "event: done" in reply
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    page.click("text=Playground")
    wait_for(page, "#model", "toy")


def test_the_reference_loads_with_no_key_and_then_takes_one(visit, keyed):
    page = visit(keyed, "/docs")
    page.click("button.authorize")
    page.fill(".modal-ux input", "k")
    page.click(".modal-ux button.authorize")
    page.click(".modal-ux .btn-done")
    assert "event: done" in run_the_example(page)


# Tokens and figures


def test_a_split_character_is_grouped_and_markup_stays_text(visit, gateway, engine, ids):
    text = "철<img src=x onerror=alert(1)>"
    engine.script = [*ids(text), EOS]
    page = visit(gateway)
    page.fill("#max-tokens", "100")
    page.focus("#prompt")
    page.keyboard.press("Control+Enter")
    wait_for(page, "#status", "ended: stop")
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
    wait_for(page, "#status", "ended")
    sent = engine.last
    subprocess.run(["sh", "-c", page.text_content("#curl")], check=True, capture_output=True)
    assert len(engine.requests) == 2 and engine.last | {"request_id": ""} == sent | {
        "request_id": ""
    }

    page.check("[value=ids]")
    page.fill("#prompt", "[5, 6]")
    page.click("#send")
    eventually(lambda: page.wait_for_timeout(20) or engine.last["token_ids"] == [5, 6])


def test_without_bytes_no_frame_is_guessed(page, engine, ids):
    # A special token brings no text, and is no part of the character after it.
    engine.script = paced([2, *ids("철"), *ids("up"), EOS], 0.01)
    send(page)
    assert frames(page) == [("철", ids("철"))]
    stream_back(page, "token_ids", "text")
    send(page)
    assert frames(page) == [] and page.locator(".chip").count() == 6
    assert "Tick bytes" in page.text_content("#detail")


def test_a_broken_character_takes_no_other_id_into_its_frame(page, engine, ids):
    first, second, _ = ids("철")
    engine.script = [first, *ids("up"), first, *ids("수"), first, second, EOS]
    send(page)
    assert frames(page) == [("수", ids("수")), ("…", [first, second])]


@pytest.mark.parametrize("mode", ["text", "chat"])
def test_with_text_alone_the_figures_count_tokens(page, engine, ids, mode):
    page.check(f"[value={mode}]")
    stream_back(page, "text")
    engine.script = [*ids("철수"), HANG]
    send(page, until="streaming")
    wait_for(page, "#text", "철수")
    assert page.text_content("#count") == page.text_content("#rate") == "–"
    page.click("#stop")
    wait_for(page, "#status", "stopped")

    def script(body):
        yield from ids("up")
        while not has_shown_first.is_set():
            yield 0.02
        yield from [*ids("철수라"), EOS]

    engine.script, has_shown_first = script, threading.Event()
    # By the page's clock, all later text arrives one second after the first.
    page.evaluate("() => { performance.now = () => text.textContent ? 1000 : 0 }")
    send(page, "again", until="streaming")
    wait_for(page, "#text", "up")
    has_shown_first.set()
    wait_for(page, "#status", "ended")
    assert (page.text_content("#count"), page.text_content("#rate")) == ("11", "10.0")


def test_a_new_run_keeps_nothing_of_the_last(page, engine, ids):
    send(page)
    page.focus(".chip")
    assert page.text_content("#detail").startswith("id ")
    engine.script = [HANG]
    send(page, until="streaming")
    assert page.text_content("#detail").startswith("A frame joins")
    assert page.locator("#text, #chips, dd:not(#status)").all_text_contents() == [*"–––", "", ""]


def test_a_long_reply_follows_its_end(page, engine, ids):
    engine.script = [ids("up\n" * 40), EOS]
    page.fill("#max-tokens", "200")
    send(page)
    assert is_scrolled_to_end(page, "#output")


# Chat


def test_a_stopped_turn_stays_and_is_sent_on(chat, engine, ids):
    engine.script = [*ids("<think>hm</think>up"), HANG]
    send(chat, "one", until="streaming")
    wait_for(chat, "#text", "up")
    chat.click("#stop")
    wait_for(chat, "#status", "stopped")
    eventually(lambda: engine.running == 0)
    assert chat.text_content("#reasoning") == "hm"
    assert (history(chat), notes(chat)) == (["one", "up"], ["stopped"])
    engine.script = [EOS]
    assert messages_sent(chat, "two") == ["one", "up", "two"]


def test_a_turn_that_fails_midway_stays(chat, engine, ids):
    engine.script = lambda body: [*ids("up"), 0.05, ERROR] if len(engine.requests) == 1 else 500
    send(chat, "one", until="failed")
    assert (history(chat), notes(chat)) == (["one", "up"], ["failed"])


def test_a_refused_message_goes_back_in_its_box(chat, engine):
    engine.script = 400
    send(chat, "one", until="failed")
    assert (history(chat), chat.input_value("#prompt")) == ([], "one")


@pytest.mark.parametrize("mode", ["chat", "text"])
def test_what_is_typed_during_a_reply_is_kept(chat, engine, ids, mode):
    engine.script = [*ids("up"), EOS]
    engine.core_frozen = True
    send(chat, "one", until="streaming")
    assert chat.input_value("#prompt") == ""
    chat.check(f"[value={mode}]")
    chat.fill("#prompt", "two")
    chat.keyboard.press("Control+Enter")
    engine.core_frozen = False
    wait_for(chat, "#status", "ended")
    assert (chat.input_value("#prompt"), history(chat)) == ("two", ["one", "up"])
    chat.check("[value=chat]")
    assert chat.input_value("#prompt") == ("two" if mode == "chat" else "")


def test_new_chat_during_a_reply_stops_it_for_good(chat, engine, ids):
    engine.script = [*ids("up"), EOS]
    send(chat, "one")
    engine.script = [*ids("down"), HANG]
    send(chat, "two", until="streaming")
    wait_for(chat, "#text", "down")
    chat.click("#clear")
    eventually(lambda: engine.running == 0)
    assert chat.locator("#status, #text").all_text_contents() == ["ready", ""]
    assert (history(chat), focused(chat)) == ([], "prompt")
    engine.script = [EOS]
    assert messages_sent(chat, "three") == ["three"]


@pytest.mark.parametrize("cause", ["unticked", "only reasoning", "stopped"])
def test_a_turn_with_no_text_is_shown_but_not_sent_on(chat, engine, ids, cause):
    stream_back(chat, "token_ids" if cause == "unticked" else "text")
    scripts = {"unticked": [*ids("up"), EOS], "only reasoning": [*ids("<think>hm"), EOS]}
    engine.script = scripts.get(cause, [HANG])
    send(chat, "one", until="streaming" if cause == "stopped" else "ended")
    chat.keyboard.press("Escape")
    chat.locator("#stop:disabled").wait_for()
    assert history(chat) == ["one", ""] and "not sent again" in notes(chat)[0]
    engine.script = [EOS]
    assert messages_sent(chat, "two") == ["two"]


def test_the_history_shows_its_newest_turn(chat, engine, ids):
    engine.script = [*ids("<b>up\n" * 4), EOS]
    for _ in range(4):
        send(chat, "<i>one")
    assert is_scrolled_to_end(chat, "#messages") and not chat.locator("#messages li *").count()
    chat.check("[value=text]")
    chat.check("[value=chat]")
    assert is_scrolled_to_end(chat, "#messages")


# The curl box


def test_the_curl_box_holds_the_request_that_made_the_reply(chat, engine, ids):
    engine.script = [*ids("up"), EOS]
    with chat.expect_request("**/chat/completions") as request:
        send(chat, "one")
    assert curl_body(chat) == request.value.post_data_json
    assert "last request" in chat.text_content("#curl-title")
    chat.fill("#prompt", "two")
    assert "next request" in chat.text_content("#curl-title")
    promised = curl_body(chat)
    with chat.expect_request("**/chat/completions") as request:
        send(chat)
    assert promised == request.value.post_data_json == curl_body(chat)


@pytest.mark.parametrize("host", ["127.0.0.1", LAN_NAME])
def test_copy_gives_the_command_and_never_the_key(visit, keyed, host):
    page = visit(keyed, host=host)
    assert page.evaluate("isSecureContext") == (host != LAN_NAME)
    page.fill("#key", "secret")
    command = page.text_content("#curl")
    page.click("#copy")
    assert page.text_content("#copy") == "Copied"
    page.fill("#prompt", "")
    assert page.is_disabled("#copy")
    page.keyboard.press("Control+V")
    assert page.input_value("#prompt") == command
    assert "$API_KEY" in command and "secret" not in command


# The model picker


def test_the_picker_offers_what_the_key_may_use(visit, new_engine, new_gateway, tmp_path):
    odd = "<img src=x> it's  $(b)"
    first, second = new_engine(), new_engine()
    first.adapters, second.names = ["sql"], [odd]
    teams = f'[all]\nkeys = ["a"]\n[few]\nkeys = ["f"]\nmodels = [{json.dumps(odd)}]'
    (tmp_path / "teams.toml").write_text(teams)
    page = visit(new_gateway([first, second], "--teams", tmp_path / "teams.toml"))

    def sent_with(key):
        page.fill("#key", key)
        with page.expect_request("**/generate") as request:
            page.keyboard.press("Control+Enter")  # The key's box has not lost the focus.
        wait_for(page, "#status", "ended")
        return request.value.post_data_json["model"]

    assert sent_with("f") == odd and page.is_hidden("#picker") and not first.requests
    assert page.text_content("#model") == odd
    assert sent_with("a") == odd
    offered = page.locator("#picker option").all_text_contents()
    assert (
        sorted(offered) == [odd, "sql (adapter of toy)", "toy"] and not page.locator("img").count()
    )
    page.select_option("#picker", "sql")
    assert curl_body(page)["model"] == page.text_content("#model") == "sql"
    assert sent_with("a") == first.last["model"] == "sql"
    if folder := os.getenv("TOKENWIRE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/picker.png", full_page=True)
    assert sent_with("f") == curl_body(page)["model"] == odd

    page.fill("#key", "wrong")
    page.keyboard.press("Tab")
    wait_for(page, "#model", "refused this")
    assert not page.locator("#picker option").count()


# Errors


def test_no_key_and_a_wrong_key_read_differently(visit, keyed):
    page = visit(keyed)
    for key, message in [("", "needs an API key"), ("j", "refused this"), ("열쇠", "not ASCII")]:
        page.fill("#key", key)
        send(page, until="failed")
        wait_for(page, "#error", message)
        wait_for(page, "#model", message)
    page.fill("#key", " k ")
    page.keyboard.press("Tab")
    wait_for(page, "#model", "toy")
    assert page.is_hidden("#error")
    send(page)


def test_the_page_follows_a_server_that_loads_dies_and_returns(stack, visit, new_engine, ids):
    engine = new_engine(start=False)
    gateway = stack.enter_context(tokenwire("--upstream", engine.url)).ready("/health/live")
    page = visit(gateway)
    wait_for(page, "#model", "ready")
    send(page, until="failed")
    assert "not ready yet" in page.text_content("#error")
    engine.start()
    wait_for(page, "#model", "toy")
    assert page.is_hidden("#error") and page.text_content("#status") == "ready"

    engine.script = [*ids("up"), HANG]
    send(page, until="streaming")
    wait_for(page, "#text", "up")
    gateway.kill()
    wait_for(page, "#error", "connection to the server was lost")
    send(page, until="failed")
    wait_for(page, "#error", f"127.0.0.1:{gateway.port} cannot be reached")
    wait_for(page, "#model", "cannot be reached")
    gateway.start()
    wait_for(page, "#model", "toy")
    assert page.is_hidden("#error")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("5, <b>", "“<b>” is not a token id."), ("[]", "at least one"), ("9" * 30, "not a token id")],
)
def test_bad_ids_are_named_and_not_sent(page, engine, prompt, message):
    page.check("[value=ids]")
    send(page, prompt, until="not sent")
    assert message in page.text_content("#error") and not engine.requests


# Phones and keyboards


@pytest.mark.parametrize("mode", ["text", "chat"])
def test_on_a_phone_the_reply_and_the_error_are_on_the_screen(gateway, engine, visit, ids, mode):
    page = visit(gateway, **PHONE)
    page.check(f"[value={mode}]")
    engine.script = [*ids("up\n" * 12), HANG]
    send(page, until="streaming")
    page.locator(".chip").nth(23).wait_for()
    assert all(
        is_on_screen(page, part) for part in ("#stop", "#status", "#output", ".chip >> nth=0")
    )
    page.click("#stop")
    engine.script = 400
    page.evaluate("scrollTo(0, 0)")
    send(page, "one", until="failed")
    assert is_on_screen(page, "#error") and is_on_screen(page, "#send")


def test_the_keyboard_alone_is_enough(page, engine, ids):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    engine.script = [*ids("up down"), HANG]
    press("Tab", "Tab", "ArrowRight", "ArrowRight", *["Tab"] * 9, "Enter")
    wait_for(page, "#text", "up down")
    assert focused(page) == "send"
    press("Tab", "Enter")
    wait_for(page, "#status", "stopped")
    assert focused(page) == "send"
    press("Tab", "Tab", "End")
    assert page.text_content("#detail").startswith(f"id {ids('up down')[-1]},")
    press("Tab", "Enter")
    assert page.text_content("#copy") == "Copied"


def test_escape_in_an_input_method_does_not_stop_the_reply(page, engine):
    engine.script = [HANG]
    send(page, until="streaming")
    page.dispatch_event("#prompt", "keydown", {"key": "Escape", "isComposing": True})
    assert page.text_content("#status") == "streaming"
    page.keyboard.press("Escape")
    wait_for(page, "#status", "stopped")


def test_coming_back_from_the_reference_leaves_the_form_consistent(chat):
    chat.click("text=API reference")
    chat.wait_for_url("**/docs")
    chat.go_back()
    wait_for(chat, "#model", "toy")
    assert chat.is_checked("[value=chat]") == (chat.text_content("#prompt-label") == "Your message")


# Others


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
    wait_for(page, "#status", "ended")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.text_content("#first").endswith(" ms") and float(page.text_content("#rate")) > 0
    if folder := os.getenv("TOKENWIRE_SCREENSHOTS"):
        page.focus(".chip")
        page.screenshot(path=f"{folder}/{scheme}-{width}.png", full_page=True)
