"""What every engine's controls must do, through a gateway's routes, checked against transformers.

A subclass gives `tiny`, a `TinyModels`, and `server`: a gateway with the admin key of `fleet`,
whose one engine started on `tiny.checkpoint(0)`. Each test leaves it serving.
"""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.servers import eventually
from tests.gateway.weights.fleet import get, post
from tests.support.sse import Streamed, generate, read_events, refusal

PROMPT = [5 + i * 7 % 200 for i in range(270)]  # Several blocks, and several chunks of a prefill.
SAMPLED = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True, "temperature": 0.7}
SAMPLED |= {"fields": ["token_ids", "logprobs"], "return_weight_versions": True}

_serials = itertools.count()


def call(server, route, **body):
    reply = post(server, route, **body)
    assert reply.status_code == 200, reply.text
    return reply


def update(server, path, **more):
    version = f"step-{next(_serials)}"
    assert not call(server, "/weights", path=str(path), version=version, **more).json()["failed"]
    return version


def across(server, meanwhile, stop="/pause?mode=keep&clear_cache=false", go="/resume", **body):
    """Replies that had begun when the engine was stopped. Each is longer, should one outrun it."""
    for max_tokens in (80, 400, 3000):
        asked = SAMPLED | body | {"max_tokens": max_tokens}
        with server.http.stream("POST", "/v1/generate", json=asked) as response:
            events = read_events(response)
            first = next(events)
            call(server, stop)
            meanwhile()
            call(server, go)
            yield Streamed.of([first, *events])
    raise AssertionError("Every reply had ended before the engine stopped.")


def spans_of(reply):
    return reply.events[-1]["weight_versions"]


class Scored:
    temperature = 1.0
    """That of the logprobs: the request's, on an engine that gives processed ones."""

    @pytest.fixture
    def check(self, tiny):
        """Each logprob is that of its span's checkpoint, which `paths` has by version."""

        def check(reply, paths):
            expected = []
            for span in spans_of(reply):
                scores = tiny.logprobs(paths[span["version"]], PROMPT, reply.ids, self.temperature)
                expected += scores[span["start"] : span["end"]]
            assert reply.joined("logprobs") == pytest.approx(expected, abs=1e-3)

        return check


class ControlsContract(Scored):
    def test_new_weights_leave_nothing_of_a_cached_prompt(self, server, tiny, check):
        for path in (tiny.checkpoint(0), tiny.checkpoint(1)):
            version = update(server, path)
            assert get(server, "/weight_info") == {"weight_version": version}
            for _ in range(2):
                check(generate(server, **SAMPLED), {version: path})

    def test_a_frozen_stream_goes_on_under_the_new_weights(self, server, tiny, check):
        paths = {update(server, tiny.checkpoint(0)): tiny.checkpoint(0)}

        def load_the_next():
            path = tiny.checkpoint(len(paths) % 2)
            paths[update(server, path)] = path
            assert get(server, "/is_paused") == {"is_paused": True}

        replies = across(server, load_the_next)
        check(next(reply for reply in replies if len(spans_of(reply)) == 2), paths)

    def test_a_stream_may_finish_first(self, server, tiny, check):
        old = update(server, tiny.checkpoint(0))
        asked = SAMPLED | {"max_tokens": 40}
        with server.http.stream("POST", "/v1/generate", json=asked) as response:
            events = read_events(response)
            first = next(events)
            update(server, tiny.checkpoint(1), mode="wait")
            check(Streamed.of([first, *events]), {old: tiny.checkpoint(0)})

    def test_a_folder_is_read_anew_and_not_needed_afterwards(self, server, tiny, check, tmp_path):
        for source in (tiny.checkpoint(1), tiny.checkpoint(0)):
            shutil.copytree(source, tmp_path, dirs_exist_ok=True)
            version = update(server, tmp_path)
            (tmp_path / "model.safetensors").write_bytes(b"")
            check(generate(server, **SAMPLED), {version: source})

    def test_a_failed_load_leaves_the_old_weights(self, server, tiny, check, tmp_path):
        version = update(server, tiny.checkpoint(1))
        for path, words in self.bad_checkpoints(tiny, tmp_path):
            reply = post(server, "/weights", path=str(path), version="bad")
            assert words in refusal(reply, self.status_of_a_bad_load).message
            eventually(lambda: server.status() == 200, 120)
            check(generate(server, **SAMPLED), {version: tiny.checkpoint(1)})

    status_of_a_bad_load = 400

    def bad_checkpoints(self, tiny, folder):
        yield folder / "absent", "no such folder"
        yield folder, "no weight files"
        yield tiny.checkpoint(2, vocab_size=512), "vocab_size is 512"
        yield tiny.checkpoint(2, num_hidden_layers=1), "num_hidden_layers is 1"
        shutil.copytree(tiny.checkpoint(0), folder, dirs_exist_ok=True)
        weights = Path(folder, "model.safetensors")
        weights.write_bytes(weights.read_bytes()[:-100])
        yield folder, "Cannot load"
        shutil.copy(Path(tiny.checkpoint(3, hidden_size=256), weights.name), weights)
        yield folder, "has the shape"

    @pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
    def test_a_request_waits_out_a_pause(self, server, tiny, check, mode):
        call(server, f"/pause?mode={mode}")
        with ThreadPoolExecutor() as pool:
            try:
                reply = pool.submit(generate, server, **SAMPLED)
                version = update(server, tiny.checkpoint(1))
                assert not reply.done()
            finally:
                call(server, "/resume")
            check(reply.result(), {version: tiny.checkpoint(1)})

    def test_sleep_and_wake_by_parts(self, server, tiny, check):
        call(server, "/sleep?level=1")
        assert call(server, "/wake_up?tags=weights").json()["status"] == "sleeping"
        version = update(server, tiny.checkpoint(0))
        assert get(server, "/is_sleeping") == {"is_sleeping": True}
        assert call(server, "/wake_up?tags=kv_cache").json()["status"] == "awake"
        check(generate(server, **SAMPLED), {version: tiny.checkpoint(0)})

    def test_a_reset_and_a_new_name(self, server, tiny, check):
        update(server, tiny.checkpoint(0))
        generate(server, **SAMPLED)
        assert call(server, "/reset_prefix_cache?reset_running_requests=true").json()["success"]
        call(server, "/update_weight_version", new_version=(name := f"named-{next(_serials)}"))
        check(reply := generate(server, **SAMPLED), {name: tiny.checkpoint(0)})
        assert reply.usage["prompt_tokens_details"]["cached_tokens"] == 0
