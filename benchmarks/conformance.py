"""llmprobe's required checks, against tokenwire and `vllm serve`, with the same engine behind.

python -m benchmarks.conformance FOLDER [tokenwire] [vllm]

It probes the servers that are named, then compares the reports that FOLDER holds. `.ci/setup`
installs llmprobe. The stand-in's mode is `terse`, unless STANDIN_MODE is set: `real` runs the
weights, for thousands of tokens on one core.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.load import table
from harness.servers import MODEL, ROOT, standin, tokenwire, vllm_serve

LLMPROBE = ROOT / "tests/clients/node_modules/llmprobe/bin/dist/llmprobe.mjs"
ENGINE = ("--max-model-len", "8192", "--max-num-seqs", "8")
ENV = standin(os.environ.get("STANDIN_MODE", "terse"))
SERVERS = {
    "tokenwire": lambda: tokenwire(MODEL, "--engine", "vllm", "--", *ENGINE, env=ENV),
    # Without these options vLLM has neither tools nor stored responses.
    "vllm": lambda: vllm_serve(
        *(*ENGINE, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        env=ENV | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    ),
}


def probe(server, report):
    """llmprobe goes on to grade the model, which is no test of a server, and has no option to skip
    that. So the server is stopped after the checks, and llmprobe saves what it has."""
    command = ["node", LLMPROBE, f"{server.url}/v1", "--model", MODEL, "--timeout", "900"]
    # By default it asks for a thinking budget, which vLLM refuses for a model that cannot think.
    command += ["--reasoning", "default"]
    command += ["--no-bench", "--no-save", "--no-color", "--save", report]
    env = {"PATH": os.environ["PATH"], "HOME": str(report.parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as llmprobe:
        # The checks are the paragraph that follows the settings.
        read_to(llmprobe.stdout, "concurrency:")
        read_to(llmprobe.stdout, "")
        read_to(llmprobe.stdout, "")
        server.kill()
        llmprobe.stdout.read()


def read_to(lines, first_word):
    for line in lines:
        print(line, end="", flush=True)
        if line.strip().partition(" ")[0] == first_word:
            return


def compare(reports):
    scores = {}
    for name, report in reports.items():
        for surface in report["bySurface"]:
            score = f"{surface['passed']} of {surface['total']}"
            scores.setdefault(surface["surface"], {})[name] = score
    scores["all"] = {name: f"{r['passed']} of {r['total']}" for name, r in reports.items()}
    rows = [[surface, *(of.get(name, "") for name in reports)] for surface, of in scores.items()]
    table(["API", *reports], rows)
    for name, report in reports.items():
        for result in report["results"]:
            if result["outcome"] not in ("pass", "skipped"):
                why = result.get("reason") or result.get("failures")
                print(name, result["outcome"], result["id"], why)


def main(folder, *names):
    paths = {name: Path(folder, f"{name}.json").resolve() for name in SERVERS}
    for name in names:
        with SERVERS[name]() as server:
            probe(server.ready(timeout=900), paths[name])
    saved = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    compare({name: report["conformance"] for name, report in saved.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
