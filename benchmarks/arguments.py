"""Microseconds of CPU for each token of a call's argument, as the argument gets longer.

python -m benchmarks.arguments [--data FOLDER] [--tokens N ...] [--seconds S]

The argument is a Python file, and comes one id a step, in Qwen 3's vocabulary. tokenwire's figure
is for a whole gateway in memory, from the engine's step to the bytes of the event, with the
scripted engine's own cost. vLLM's is for its detokenizer and parser alone, and stops after
`--seconds`. "Pieces" counts the events that carry some of the argument.
"""

import argparse
import inspect
import json
import os
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.load import table
from benchmarks.vllm_parsers import VllmReply
from tests.support.chat_cases import Answer, in_steps, source_of, tokenizer_of
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import read_events

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
REQUEST = {
    "messages": [{"role": "user", "content": "Write the file."}],
    "tools": [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS}}],
    "chat_template_kwargs": {"enable_thinking": False},
    "stream": True,
}


def json_call(text):
    return json.dumps({"name": "write", "arguments": {"text": text}})


def tag_call(text):
    return f"<function=write>\n<parameter=text>\n{text}\n</parameter>\n</function>"


SYNTAXES = {
    "JSON": (json_call, "tokenizers/qwen3/chat_template.jinja", "hermes"),
    "tags": (tag_call, "templates/Qwen3-Coder.jinja", "qwen3_coder"),
}
"""How a call is written, the template that goes with that, and vLLM's parser for it."""


def reply_of(tokenizer, write_call, count):
    """A text, and the ids of a reply that has it as an argument. They number about `count`."""

    def made(letters):
        text = "".join(islice(cycle(inspect.getsource(argparse)), letters))
        reply = f"<tool_call>\n{write_call(text)}\n</tool_call><|im_end|>"
        return text, tokenizer.encode(reply, add_special_tokens=False)

    return made(4 * count * count // len(made(4 * count)[1]))


def summary(seconds, token_ids, choices, text):
    (call,) = Answer.of_choices(choices).calls
    assert json.loads(call["arguments"])["text"].strip() == text.strip()
    pieces = sum(bool(choice["delta"].get("tool_calls")) for choice in choices)
    return [f"{seconds / len(token_ids) * 1e6:.1f}", pieces]


def measure_ours(gateway, engine, text, token_ids):
    engine.script = token_ids
    start = time.process_time()
    response = gateway.http.post("/v1/chat/completions", json=REQUEST | {"model": "long"})
    seconds = time.process_time() - start
    bodies = [event.get("data", "[DONE]") for event in read_events(response)]
    choices = [choice for body in bodies if body != "[DONE]" for choice in body["choices"]]
    return summary(seconds, token_ids, choices, text)


def measure_vllm(reply, text, token_ids, most_seconds):
    steps, deltas = in_steps(token_ids, [1]), []
    start = time.process_time()
    for delta, _ in reply.deltas(steps, "stop"):
        deltas.append(delta)
        if len(deltas) % 100 == 0 and (seconds := time.process_time() - start) > most_seconds:
            return [f"{seconds / len(deltas) * 1e6:.1f} over the first {len(deltas):,}", "-"]
    seconds = time.process_time() - start
    choices = [{"delta": delta.model_dump()} for delta in deltas if delta]
    return summary(seconds, token_ids, choices, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.getenv("TOKENWIRE_TEST_DATA"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the outside test data with --data or TOKENWIRE_TEST_DATA")

    folder, rows = options.data / "tokenizers/qwen3", []
    tokenizer = tokenizer_of(folder)
    for syntax, (write_call, template, vllm_parser) in SYNTAXES.items():
        with MemoryGateway(tokenizer, chat_template=options.data / template) as gateway:
            (engine,) = gateway.add_model("long", tokenizer, context_length=1 << 20).ready
            for count in (200, *options.tokens):
                text, token_ids = reply_of(tokenizer, write_call, count)
                ours = measure_ours(gateway, engine, text, token_ids)
                reply = VllmReply(vllm_parser, None, source_of(folder), REQUEST, engine.last.prompt)
                theirs = measure_vllm(reply, text, token_ids, options.seconds)
                rows.append([syntax, f"{count:,}", *ours, *theirs])
            del rows[-len(options.tokens) - 1]  # The first run fills caches.
    table(["Syntax", "Tokens", "tokenwire, µs", "Pieces", "vLLM, µs", "Pieces"], rows)


if __name__ == "__main__":
    main()
