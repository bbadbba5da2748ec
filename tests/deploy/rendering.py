"""Renders the chart with helm."""

import subprocess
from pathlib import Path

import yaml

from harness.servers import ROOT

CHART = ROOT / "deploy/chart"
MODELS = ("--values", Path(__file__).with_name("models.yaml"))
AUTOSCALED = (
    "engine.autoscaling.enabled=true,engine.autoscaling.prometheusUrl=http://prometheus:9090"
)


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(*options, release="tokenwire", stdin=None):
    documents = yaml.safe_load_all(run("helm", "template", release, CHART, *options, stdin=stdin))
    return {(d["kind"], d["metadata"]["name"]): d for d in documents if d}


def render_values(values, release="tokenwire"):
    return render("--values", "-", release=release, stdin=yaml.dump(values))


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def scaled_object(*options):
    return render("--set", AUTOSCALED, *options)["ScaledObject", "tokenwire-engines"]["spec"]
