"""Every chat case and family turn of the outside data, through a whole gateway."""

import os
from pathlib import Path

import pytest

from tests.support.case_gateway import CaseGateways
from tests.support.chat_cases import BATCHINGS, faults, load_chat_cases, load_turns

pytestmark = pytest.mark.shared

DATA = Path(os.getenv("TOKENWIRE_TEST_DATA", "missing"))
CASES = [*load_chat_cases(DATA), *load_turns(DATA)] if DATA.is_dir() else []


@pytest.fixture(scope="module")
def gateways():
    with CaseGateways() as gateways:
        yield gateways


@pytest.mark.parametrize(
    "case",  # Each tokenizer is loaded by one worker.
    [pytest.param(c, id=c.name, marks=pytest.mark.xdist_group(c.folder.name)) for c in CASES],
)
def test_a_case_holds_however_its_ids_come(gateways, case):
    for stream in (False,) if case.collected_only else (False, True):
        for batching, sizes in BATCHINGS.items():
            if found := faults(case.expect, gateways.ask(case, sizes, stream=stream)):
                way = "streamed" if stream else "collected"
                pytest.fail(f"{way}, {batching}: {'; '.join(found)}", pytrace=False)
