"""The GRPO example, run as its reader would, on the default model."""

import json
import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from harness.servers import MODEL, PATIENT, QUIET, ROOT, standin, tokenwire, vllm_serve

pytestmark = pytest.mark.tools

KEY = ("--admin-key", "boss")
PROCESSED = ("--logprobs-mode", "processed_logprobs")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
CACHED_MODEL = {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}  # The engines have fetched it.


@pytest.fixture
def train(new_gateway, tmp_path):
    def run(engines, steps, rollouts=12):
        gateway = new_gateway(
            [e.ready() for e in engines], *KEY, "--upstream-admin-key", "boss", *PATIENT
        )
        command = [sys.executable, ROOT / "examples/grpo.py", gateway.url, "--steps", str(steps)]
        env = QUIET | ONE_THREAD | {"TOKENWIRE_ADMIN_KEY": "boss"} | CACHED_MODEL
        result = subprocess.run(
            [*command, "--rollouts", str(rollouts), "--folder", tmp_path],
            env=env,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert result.returncode == 0, result.stderr[-3000:]
        rows = [json.loads(line) for line in result.stdout.splitlines()]
        print(result.stdout)
        assert [row["step"] for row in rows] == [*range(steps + 1)]
        assert max(row["logprob_gap"] for row in rows) < 1e-3
        return rows

    return run


def test_the_reward_rises_on_two_local_engines(stack, train):
    options = (MODEL, "--engine", "local", *KEY, *PROCESSED, *PATIENT)
    engines = [stack.enter_context(tokenwire(*options)) for _ in range(2)]
    rows = train(engines, steps=3)
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.1


@pytest.mark.vllm
def test_the_logprobs_are_right_on_vllms_own_runner(stack, train):
    env = standin("real") | {"VLLM_SERVER_DEV_MODE": "1"}
    options = ("--max-model-len", "256", "--dtype", "float32", *PROCESSED)
    train([stack.enter_context(vllm_serve(*options, env=env))], steps=1, rollouts=4)
