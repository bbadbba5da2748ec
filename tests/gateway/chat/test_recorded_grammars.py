"""What the families' templates write must be accepted by the grammar of a matching request."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.case_gateway import CaseGateways
from tests.support.chat_cases import faults, load_chat_cases, load_turns, source_of, tokenizer_of
from tests.support.grammars import Xgrammar, accepts, local_grammar

pytestmark = [pytest.mark.shared, pytest.mark.vllm]

_DATA = Path(os.environ.get("TOKENWIRE_TEST_DATA", ""))
FOLDERS = sorted(file.parent.name for file in _DATA.glob("families/*/turns.jsonl"))


@pytest.fixture(scope="module")
def gateways():
    with CaseGateways() as gateways:
        yield gateways


def check(gateways, case, wrong=()):
    answer = gateways.ask(case, [1 << 20], stream=False)
    assert not answer.error, (case.name, answer.error)
    sampling = gateways.last_request(case).sampling
    is_small = tokenizer_of(case.folder).vocab_size < 10_000  # llguidance loads others slowly.
    for library in (Xgrammar, local_grammar) if is_small else (Xgrammar,):

        def takes(reply, library=library):
            ids = tokenizer_of(case.folder).encode(reply, add_special_tokens=False)
            grammar = sampling.structured_outputs
            return accepts(library(grammar, source_of(case.folder), sampling.stop_token_ids), ids)

        assert takes(case.reply), (case.name, library.__name__, case.request.get("tool_choice"))
        for right, other in wrong:
            assert not takes(case.reply.replace(right, other)), (case.name, other)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_turn_is_accepted_and_a_wrong_call_is_not(gateways, data, folder):
    for case in [case for case in load_turns(data) if case.group == folder]:
        tools = [
            tool | {"function": tool["function"] | {"strict": True}}
            for tool in case.request["tools"]
        ]
        wrong = [("write_file", "wipe_file"), ("path", "paths"), ("3", "3.5")]
        is_forced = case.name.endswith("/call")
        strict = replace(case, request=case.request | {"tools": tools})
        check(gateways, strict, wrong if case.name.endswith("calls") else ())
        if is_forced:
            check(
                gateways, replace(case, request=case.request | {"tool_choice": "required"}), wrong
            )


def test_the_cases_with_a_grammar_are_accepted(gateways, data):
    kinds = ("schema-with-tools", "grammar-with-thinking", "schema-refs")
    cases = [case for case in load_chat_cases(data) if case.group in kinds]
    assert cases
    for case in cases:
        check(gateways, case)
        assert not faults(case.expect, gateways.ask(case, [1], stream=True))
