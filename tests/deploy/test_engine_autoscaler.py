"""The chart's autoscaler for engines. KEDA does not run here, so its parts are checked one by one."""

import math

import pytest
import yaml

from tests.deploy.rendering import render, run, scaled_object

pytestmark = pytest.mark.tools


def series_of(gateway, ratio, engines, job="tokenwire"):
    labels = f'namespace="default",job="{job}",instance="{gateway}"'
    sizes = [
        f'tokenwire_engine_cache_capacity_tokens{{{labels},engine="{i}"}}' for i in range(engines)
    ]
    return [
        {"series": f"tokenwire_working_set_ratio{{{labels}}}", "values": str(ratio)},
        *({"series": size, "values": "800000"} for size in sizes),
    ]


def test_the_size_that_it_asks_for_stays_as_engines_join(tmp_path):
    (trigger,) = scaled_object()["triggers"]
    metadata, other_release = trigger["metadata"], series_of("c", 9, 9, job="other")

    def case(series, *values):
        samples = [{"labels": "{}", "value": value} for value in values]
        check = {"expr": metadata["query"], "eval_time": "0m", "exp_samples": samples}
        return {"input_series": series + other_release, "promql_expr_test": [check]}

    cases = [
        case(series_of("a", 3, 1) + series_of("b", 2.75, 1), 3),
        case(series_of("a", 1.5, 2) + series_of("b", 0.75, 4), 3),  # One has yet to find them all.
        case(series_of("a", 0.75, 4) + series_of("b", 0.5, 4), 3),
        case([]),
    ]
    (tmp_path / "cases.yaml").write_text(yaml.dump({"tests": cases}))
    run("promtool", "test", "rules", tmp_path / "cases.yaml")
    # For this type of metric, Kubernetes divides by the threshold and rounds up.
    assert trigger["metricType"] == "AverageValue"
    assert math.ceil(3 / float(metadata["threshold"])) == 4
    assert metadata["ignoreNullValues"] == "false"


def test_a_prometheus_that_needs_a_key():
    more = "engine.autoscaling.trigger"
    values = f"{more}.authenticationRef.name=own,{more}.metadata.authModes=bearer"
    (trigger,) = scaled_object("--set", values)["triggers"]
    assert trigger["authenticationRef"] == {"name": "own"}
    assert trigger["metadata"].keys() >= {"authModes", "query", "serverAddress"}


def test_it_is_off_by_default_and_in_the_values_of_an_earlier_release():
    for options in ((), ("--set", "engine.autoscaling=null")):
        objects = render(*options)
        assert ("ScaledObject", "tokenwire-engines") not in objects
        assert objects["Deployment", "tokenwire-engines"]["spec"]["replicas"] == 1


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ("engine.replicas=0", "engine.replicas"),
        ("engine.replicas=5", "maxReplicas"),
        ("engine.autoscaling.prometheusUrl=", "prometheusUrl"),
        ("engine.autoscaling.scaleDownMinutes=61", "scaleDownMinutes"),
        ("engine.kind=none,engine.upstreams={http://a:8000}", "engine.kind"),
    ],
)
def test_values_that_could_not_scale_are_refused(wrong, named):
    with pytest.raises(AssertionError, match=named):
        scaled_object("--set", wrong)
