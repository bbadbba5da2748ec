"""Renders the chart with helm."""

import subprocess

import yaml

from harness.servers import ROOT

CHART = ROOT / "deploy/chart"
AUTOSCALED = (
    "engine.autoscaling.enabled=true,engine.autoscaling.prometheusUrl=http://prometheus:9090"
)


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(*options):
    documents = yaml.safe_load_all(run("helm", "template", "tokenwire", CHART, *options))
    return {(d["kind"], d["metadata"]["name"]): d for d in documents if d}


def scaled_object(*options):
    return render("--set", AUTOSCALED, *options)["ScaledObject", "tokenwire-engines"]["spec"]
