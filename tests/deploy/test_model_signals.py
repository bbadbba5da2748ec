"""With several models, each one's autoscaler and alerts follow its own figures. promtool runs them."""

import pytest
import yaml

from tests.deploy.rendering import MODELS, render, run

pytestmark = pytest.mark.tools

OURS = {"namespace": "default", "job": "tokenwire"}


@pytest.fixture(scope="module")
def objects():
    return render(*MODELS)


def labelled(metric, **labels):
    return metric + "{" + ",".join(f'{k}="{v}"' for k, v in (OURS | labels).items()) + "}"


def series(metric, values, **labels):
    name = labelled(f"tokenwire_{metric}", **{"instance": "a"} | labels)
    return {"series": name, "values": f"{values}x20"}


def check(folder, *cases):
    """A case is some series, a query, and the samples that it must give."""
    tests = [
        {
            "interval": "1m",
            "input_series": inputs,
            "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": samples}],
        }
        for inputs, query, samples in cases
    ]
    (folder / "cases.yaml").write_text(yaml.dump({"tests": tests}))
    run("promtool", "test", "rules", folder / "cases.yaml")


def firing(objects, alert, inputs, *label_sets):
    (group,) = objects["PrometheusRule", "tokenwire"]["spec"]["groups"]
    (query,) = (rule["expr"] for rule in group["rules"] if rule["alert"] == f"Tokenwire{alert}")
    samples = [{"labels": labelled("", **labels), "value": 1} for labels in label_sets]
    return inputs, f"({query}) * 0 + 1", samples


def test_each_autoscaler_reads_its_own_model(objects, tmp_path):
    inputs = [
        series("working_set_ratio", 0.5, model="org/first"),
        series("working_set_ratio", 2, model="second"),
        series("engine_cache_capacity_tokens", 9, model="org/first", engine=0),
        *(series("engine_cache_capacity_tokens", 9, model="second", engine=i) for i in (1, 2, 3)),
    ]
    first, second = (
        objects[key]["spec"]["triggers"][0]["metadata"]["query"]
        for key in sorted(objects)
        if key[0] == "ScaledObject"
    )
    check(
        tmp_path,
        (inputs, first, [{"labels": "{}", "value": 0.5}]),
        (inputs, second, [{"labels": "{}", "value": 6}]),
    )


def test_a_healthy_model_hides_no_other(objects, tmp_path):
    def pool(model, up):
        return [series("held_requests", 0, model=model), series("engine_up", up, model=model)]

    healthy = [series("streams", 0), *pool("org/first", 1)]
    others = [*pool("second", 1), *pool("third", 1)]
    requests = [
        series("requests_total", "0+6000", model="org/first", outcome="ok"),
        series("requests_total", "0+6", model="second", outcome="no_engine"),
    ]
    files = [series("key_file_ok", ok, option="teams", instance=ok) for ok in (0, 1)]
    check(
        tmp_path,
        firing(objects, "ModelDown", healthy + others),
        firing(objects, "ModelDown", healthy + others + pool("unlisted", 0), {"model": "unlisted"}),
        # The third has never had an engine, and so has no series.
        firing(
            objects,
            "ModelDown",
            healthy + pool("second", 0),
            {"model": "second"},
            {"model": "third"},
        ),
        firing(objects, "ModelDown", [series("streams", 0)]),
        firing(objects, "NoEngine", [series("streams", 0)], {}),
        firing(objects, "Errors", requests, {"model": "second"}),
        firing(objects, "KeyFileBroken", files, {"option": "teams"}),
        firing(objects, "KeyFileBroken", files[1:]),
    )
