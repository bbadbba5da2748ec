"""Other people's clients and tools, unchanged."""

import json
import os
import subprocess
from pathlib import Path

import pydantic
import pytest

from harness.scripted import CUT, ScriptedVllm
from harness.servers import BIN, MODEL, QUIET, ForkedProcess, tokenwire

pytestmark = pytest.mark.tools

END_OF_TURN = 3
CALLS = "철 " + "".join(
    f'<tool_call>{{"name":"add","arguments":{{"a":{a}}}}}</tool_call>' for a in (1, 2)
)


def run(*command, env=None, **options):
    env = os.environ | QUIET | (env or {})
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=env, **options
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def run_module(*command, env):
    """Forked, as importing torch and transformers is most of what these tools take."""
    with ForkedProcess("vllm", command, 0, env) as tool:
        assert tool.exit_code(timeout=900) == 0, tool.log[-6000:]


def test_the_npm_sdk(gateway, engine, ids):
    engine.script = lambda body: (
        [7, 0.05, CUT] if body["token_ids"] == [9] else [*ids(CALLS), END_OF_TURN]
    )
    result = json.loads(run("node", Path(__file__).with_name("sdk.js"), f"{gateway.url}/v1"))
    assert result == {"choices": [["철", [{"a": 1}, {"a": 2}]]] * 3, "error": "engine_failed"}


class add(pydantic.BaseModel):
    a: int


def test_langchain(gateway, engine, ids):
    from langchain_openai import ChatOpenAI, OpenAI

    options = {"model": "toy", "base_url": f"{gateway.url}/v1", "api_key": "none"}
    chat = ChatOpenAI(**options)
    engine.script = [*ids(CALLS), END_OF_TURN]
    first, *rest = chat.bind_tools([add]).stream("Hello")
    for reply in (sum(rest, first), chat.bind_tools([add]).invoke("Hello")):
        assert [call["args"] for call in reply.tool_calls] == [{"a": 1}, {"a": 2}]

    call = '<tool_call>{"name": "add", "arguments": {"a": 3}}</tool_call>'
    for method, reply in (("function_calling", call), ("json_schema", '{"a": 3}')):
        engine.script = [*ids(reply), 1]
        assert chat.with_structured_output(add, method=method).invoke("Hello") == add(a=3)
    assert OpenAI(**options).batch(["one", "two"]) == ['{"a": 3}'] * 2


@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "completions"), ("openai-chat", "chat/completions")]
)
def test_vllm_bench_serve(local, tmp_path, backend, path):
    run_module(
        *("vllm.entrypoints.cli.main", "bench", "serve"),
        *("--base-url", local.url, "--backend", backend),
        *("--endpoint", f"/v1/{path}", "--dataset-name", "random", "--num-prompts", 4),
        *("--random-input-len", 16, "--random-output-len", 5),
        *("--save-result", "--result-filename", tmp_path / "result.json"),
        env={"STANDIN_MODE": "replay"},
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 20)


def test_lm_eval_scores_as_its_own_transformers_back_end(local, tmp_path):
    questions = [
        {"q": "The capital of France is", "choices": [" Paris", " a large grey fish"], "a": 0},
        {"q": "In Korean, thank you is", "choices": [" 감사합니다", " merci 🫠"], "a": 0},
        {"q": "Two and two make", "choices": [" five.", " four."], "a": 1},
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "quiz", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": "a", "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def scores(model, arguments):
        run_module(
            *("lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"),
            *(
                "--tasks",
                tmp_path / "quiz.yaml",
                "--log_samples",
                "--output_path",
                tmp_path / model,
            ),
            env={"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)},
        )
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        rows = map(json.loads, samples.read_text().splitlines())
        return [(float(score), greedy) for row in rows for score, greedy in row["filtered_resps"]]

    ours = scores("local-completions", f"model={MODEL},base_url={local.url}/v1/completions")
    theirs = scores("hf", f"pretrained={MODEL},dtype=float32")
    assert len(ours) == 6
    assert ours == [(pytest.approx(score, abs=1e-3), greedy) for score, greedy in theirs]


def test_schemathesis_finds_no_server_error(toy_folder, toy, tmp_path):
    with ScriptedVllm(toy_folder, toy) as engine, tokenwire("--upstream", engine.url) as gateway:
        engine.script = [7, 1, *[7] * 5000]
        engine.context = 600
        output = run(
            *(BIN / "schemathesis", "run", f"{gateway.ready().url}/openapi.json", "--seed", 1),
            *("--checks", "not_a_server_error", "--max-examples", 10, "--request-timeout", 120),
            *("--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"),
            cwd=tmp_path,
        )
        assert engine.requests, output
        assert "Traceback" not in gateway.log
