"""How many recorded replies tokenwire and vLLM's own parsers each get right.

python -m benchmarks.families [--data FOLDER] [--faults]

The cases are `chat-cases.jsonl` and each family's `turns.jsonl` in the outside test data. No large
model wrote those replies. tokenwire is a whole gateway, given no option but the template. vLLM is
given the parsers that it has for the model, and the same prompt and ids. A streamed case must be
right under each batching of its ids. White space around content and reasoning is forgiven on both
sides, as no API specifies it. A wrong answer from vLLM is tried again with special tokens kept, as
most tokens' flags in the data are assumed. If the case expects no reasoning, it is also tried
without the reasoning parser. The best answer counts.
"""

import argparse
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.load import table
from benchmarks.vllm_parsers import VllmReply
from tests.support.case_gateway import CaseGateways
from tests.support.chat_cases import (
    BATCHINGS,
    Answer,
    faults,
    in_steps,
    load_chat_cases,
    load_turns,
    source_of,
)

VLLM_PARSERS = {
    "deepseek-v3.1": ("deepseek_v31", "deepseek_v3"),
    "deepseek-v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek-v4/v3.2": ("deepseek_v32", "deepseek_v3"),
    "deepseek-v4.1": ("deepseek_v41", "deepseek_v41"),
    "gemma4": ("gemma4", "gemma4"),
    "glm": ("glm47", "glm47"),
    "glm/glm-4.5": ("glm45", "glm45"),
    "gpt-oss": ("openai", "openai_gptoss"),
    "inkling": ("inkling", "inkling"),
    "kimi-k2": ("kimi_k2", "kimi_k2"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "lfm": ("lfm2", "qwen3"),
    "llama3": ("llama3_json", None),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
    "minimax-m3": ("minimax_m3", "minimax_m3"),
    "mistral": ("mistral", "mistral"),
    "muse": ("muse_glimmer", "muse_glimmer"),
    "muse/spark": ("muse", "muse"),
    "nemotron-3": ("qwen3_coder", "nemotron_v3"),
    "qwen3": ("hermes", "qwen3"),
    "qwen3/Qwen3-Coder": ("qwen3_coder", None),
    "qwen3/Qwen3.5-4B": ("qwen3_coder", "qwen3"),
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "qwen3.5/qwen3-coder-next": ("qwen3_coder", None),
    "tekken": ("mistral", None),
}
"""`--tool-call-parser` and `--reasoning-parser`, by folder, or by folder and template."""

UNFAIR_TO_VLLM = {
    "tekken/mistralai-Ministral-3-14B-Reasoning-2512": (
        "its parser picks the syntax by the vocabulary, and these cases use an older one"
    ),
}

ABOUT_REQUESTS = (
    *("bad-arguments-in-history/", "consecutive-roles/", "empty-arguments/string-in-history/"),
    *("foreign-call-id/", "grammar-with-thinking/", "history-shapes/"),
    *("reasoning-lost-in-history/", "reasoning-only-turn/", "schema-refs/", "schema-with-tools/"),
    *("several-system-messages/", "stop-inside-reasoning/", "thinking-field/"),
    *("thinking-part-in-history/", "tool-schema-in-template/", "tools-only-template/"),
)
"""How the names start of cases that try a prompt, a grammar or a stop, which no parser decides."""

WAYS = ("collected", "streamed")
SIDES = ("tokenwire", "vLLM")


@dataclass
class Result:
    name: str
    group: str
    faults: dict
    """By side and way, for those on which the case is scored."""


class ParserUnusableError(Exception):
    """vLLM has no parser for the model, or cannot set one up here."""


def ask_vllm(case, prompt, sizes, *, stream):
    folder = case.folder.name
    pair = f"{folder}/{case.template and case.template.stem}"
    parsers = VLLM_PARSERS.get(pair) or VLLM_PARSERS.get(folder)
    if pair in UNFAIR_TO_VLLM or not parsers:
        raise ParserUnusableError(UNFAIR_TO_VLLM.get(pair, "it has no parser for the model"))
    with_specials = replace(case, request=case.request | {"skip_special_tokens": False})
    setups = [(parsers, case), (parsers, with_specials)]
    if not case.expect.get("reasoning"):
        setups.append(((parsers[0], None), case))
    wrong = []
    for setup in setups:
        answer = ask_parsers(*setup, prompt, sizes, stream)
        if not faults(case.expect, answer, trim=True):
            return answer
        wrong.append(answer)
    return wrong[0]


def ask_parsers(parsers, case, prompt, sizes, stream):
    tokenizer = source_of(case.folder)
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    try:
        reply = VllmReply(*parsers, tokenizer, case.request, prompt_ids)
    except Exception as error:
        raise ParserUnusableError(f"{parsers} cannot be set up: {error!r}") from error
    finish_reason = "length" if case.expect.get("finish_reason") == "length" else "stop"
    try:
        if stream:
            return reply.streamed(in_steps(case.reply_ids, sizes), finish_reason)
        return reply.collected(case.reply_ids, finish_reason)
    except Exception as error:  # Its client would get an error.
        return Answer(error=repr(error))


def score(case, gateways, unscored):
    found = defaultdict(list)
    for way in WAYS[:1] if case.collected_only else WAYS:
        for sizes in BATCHINGS.values():
            answers = {"tokenwire": gateways.ask(case, sizes, stream=way == "streamed")}
            if not case.name.startswith(ABOUT_REQUESTS):
                prompt = answers["tokenwire"].prompt
                try:
                    answers["vLLM"] = ask_vllm(case, prompt, sizes, stream=way == "streamed")
                except ParserUnusableError as error:
                    unscored[case.name] = str(error)
            for side, answer in answers.items():
                found[side, way] += faults(case.expect, answer, trim=True)
    return Result(case.name, case.group, dict(found))


def row(label, results):
    cells = [label]
    for side in SIDES:
        for way in WAYS:
            scored = [r.faults[side, way] for r in results if (side, way) in r.faults]
            cells.append(f"{scored.count([])}/{len(scored)}" if scored else "-")
    return cells


def report(title, results):
    both = [result for result in results if ("vLLM", "collected") in result.faults]
    requests = [result for result in results if result.name.startswith(ABOUT_REQUESTS)]
    rest = [result for result in results if result not in both and result not in requests]
    groups = sorted({result.group for result in both})
    rows = [row(group, [r for r in both if r.group == group]) for group in groups]
    rows.append(row("**All that both are scored on**", both))
    for label, others in (("About the request", requests), ("No usable vLLM parser", rest)):
        if others:
            rows.append(row(label, others))
    table([title, *(f"{side}, {way}" for side in SIDES for way in WAYS)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.getenv("TOKENWIRE_TEST_DATA"))
    parser.add_argument("--faults", action="store_true", help="List each wrong answer.")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the outside test data with --data or TOKENWIRE_TEST_DATA")

    for title, load in (("Kind of case", load_chat_cases), ("Family", load_turns)):
        unscored = {}
        with CaseGateways() as gateways:
            results = [score(case, gateways, unscored) for case in load(options.data)]
        report(title, results)
        for reason, count in Counter(unscored.values()).items():
            print(f"vLLM is not scored on {count} cases, as {reason}.")
        for result in results if options.faults else ():
            for (side, way), found in result.faults.items():
                if found:
                    print(f"{side}, {way}, {result.name}: {found[0]}")


if __name__ == "__main__":
    main()
