"""vLLM's environment variables that would be dropped in process. These need no vLLM."""

import os

import pytest

from gateway.engines.vllm.arguments import check_environment
from gateway.errors import StartupError


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_API_KEY", "secret"),
        ("VLLM_SERVER_DEV_MODE", "1"),
        ("VLLM_MAX_N_SEQUENCES", "4"),
        ("VLLM_WORKER_MULTIPROC_METHOD", "fork"),
    ],
)
def test_it_is_refused_by_name(name, value):
    os.environ[name] = value
    with pytest.raises(StartupError, match=name) as refusal:
        check_environment(["other"])
    assert "secret" not in str(refusal.value)


def test_one_that_is_off_or_that_we_enforce_is_taken():
    os.environ |= {"VLLM_USE_RUST_FRONTEND": "0", "VLLM_API_KEY": "secret"}
    check_environment(["secret"])
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
