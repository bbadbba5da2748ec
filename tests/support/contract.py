"""What every engine must do. A subclass gives `server`: a gateway that serves SmolLM2.

No test knows what the model will say. Each checks a reply against another, or against `detok`.
"""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.servers import MODEL, eventually
from tests.support.sse import generate, read_events, refusal

PROMPT = "철수라는 is a name. Count: one, two, three,"
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12}


class EngineContract:
    @pytest.fixture(scope="class")
    @classmethod
    def baseline(cls, server):
        return generate(server, **GREEDY)

    @pytest.fixture
    def tokenizer(self, load):
        return load(MODEL)

    def test_text_is_a_view_of_the_ids(self, baseline, tokenizer):
        assert baseline.text == tokenizer.decode(baseline.ids)
        assert baseline.ending == ("length", None)
        assert baseline.usage["completion_tokens"] == len(baseline.ids) == 12
        assert baseline.usage["prompt_tokens"] == tokenizer.count(PROMPT)

    def test_ids_in_and_ids_out(self, server, baseline, tokenizer):
        body = GREEDY | {"prompt": tokenizer.encode(PROMPT), "fields": ["token_ids"]}
        reply = generate(server, **body)
        assert reply.ids == baseline.ids
        assert set(reply.events[0]) == {"index", "token_ids"}

    def test_collected_equals_streamed(self, server, baseline):
        reply = server.http.post("/v1/generate", json=GREEDY | {"stream": False, "n": 2}).json()
        same = {"token_ids": baseline.ids, "text": baseline.text, "finish_reason": "length"}
        assert reply["choices"] == [{"index": 0, **same}, {"index": 1, **same}]

    def test_a_stop_id(self, server, baseline):
        stop = baseline.ids[-2]
        reply = generate(server, **GREEDY, stop_token_ids=[stop])
        assert reply.ids == baseline.ids[: baseline.ids.index(stop) + 1]
        assert reply.ending == ("stop", stop)

    def test_a_stop_string(self, server, baseline):
        stop = baseline.text[2:5]
        reply = generate(server, **GREEDY, stop=stop)
        assert reply.text == baseline.text.partition(stop)[0]
        assert reply.ending == ("stop", stop)

    def test_logprobs(self, server):
        reply = generate(server, **GREEDY, fields=["token_ids", "logprobs"], top_logprobs=3)
        rows = zip(reply.ids, reply.joined("logprobs"), reply.joined("top_logprobs"), strict=True)
        for token_id, logprob, top in rows:
            assert top[0] == {"token_id": token_id, "logprob": logprob}
            assert 0 >= logprob >= top[1]["logprob"] >= top[2]["logprob"]
            assert len({entry["token_id"] for entry in top}) == len(top) == 3

    @pytest.mark.parametrize("max_tokens", [0, 1, 3])
    def test_echo_scores_the_prompt(self, server, max_tokens):
        body = {"prompt": [[111, 112, 113]], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
        reply = server.http.post("/v1/completions", json=body | {"ignore_eos": True}).json()
        logprobs = reply["choices"][0]["logprobs"]
        first, *rest = logprobs["token_logprobs"]
        assert first is None and logprobs["top_logprobs"][0] is None
        assert len(rest) == 2 + max_tokens
        for token, logprob, top in zip(
            logprobs["tokens"][1:], rest, logprobs["top_logprobs"][1:], strict=True
        ):
            assert top[token] == logprob < 0

    def test_concurrent_streams_do_not_mix(self, server, baseline):
        bodies = [GREEDY, GREEDY | {"prompt": "Other", "fields": ["logprobs"]}] * 3
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda body: generate(server, **body), bodies))
        assert [reply.ids for reply in replies[::2]] == [baseline.ids] * 3

    @pytest.mark.parametrize(
        "bad",
        [
            {"prompt": [49152]},
            {"prompt": [-1]},
            {"prompt": [2**40]},
            {"prompt": [5] * 8192},
            {"stop_token_ids": [7, None]},
            {"logit_bias": {"49152": 1}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
        ],
        ids=lambda bad: str(bad)[:40],
    )
    def test_a_bad_request_harms_no_other(self, server, baseline, bad):
        with server.http.stream("POST", "/v1/generate", json=GREEDY) as healthy:
            refusal(server.http.post("/v1/generate", json=GREEDY | bad))
            usage = list(read_events(healthy))[-1]["data"]["usage"]
            assert usage["total_tokens"] == baseline.usage["total_tokens"]

    def test_a_disconnect_aborts(self, server):
        body = b'{"prompt": "Count: 1, 2,", "max_tokens": 8000, "ignore_eos": true}'
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                b"POST /v1/generate HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body) + body
            )
            assert client.recv(100).startswith(b"HTTP/1.1 200")
        eventually(lambda: server.metric("tokenwire_engine_streams") == 0)
        self.check_engine_is_idle(server)

    def check_engine_is_idle(self, server):
        """For a subclass that can see into its engine."""

    def test_chat_through_the_sdk(self, server, tokenizer):
        sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reply = sdk.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=8,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        (choice,) = reply.choices
        assert choice.message.content == tokenizer.decode(choice.token_ids) != ""
