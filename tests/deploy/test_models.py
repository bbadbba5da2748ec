"""The chart with a list of models, with teams, and with what a cluster adds to its pods."""

import re
import subprocess
import tomllib

import pytest
import yaml

from harness.scripted import ScriptedVllm, chain
from harness.servers import eventually, free_port
from tests.deploy.pods import data_of, expand, mount, start, start_valkey
from tests.deploy.rendering import MODELS, pod_of, render, render_values
from tests.support.loopback import HAS_IPV6
from tests.support.sse import generate

pytestmark = pytest.mark.tools

FIRST, SECOND = "tokenwire-engines", "tokenwire-second-23963fe6"


@pytest.fixture(scope="module")
def objects():
    return render(*MODELS)


def names_of(objects, kind):
    return {name for its_kind, name in objects if its_kind == kind}


def container_of(objects, name):
    return pod_of(objects, name)["containers"][0]


def test_each_model_has_its_own_values_over_the_defaults(objects):
    first, second = container_of(objects, FIRST), container_of(objects, SECOND)
    assert first["args"][-2:] == ["--enable-lora", "--revision=v1"]
    assert " ".join(second["args"]).endswith(
        "-- --tensor-parallel-size 4 --max-model-len 1048576 --revision=v2 --trust-remote-code"
    )
    assert "--served-model-name=second" in second["args"]
    assert second["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert pod_of(objects, FIRST)["nodeSelector"] == {"gpu": "h100", "zone": "a"}
    assert pod_of(objects, SECOND)["nodeSelector"] == {"gpu": "h200"}
    assert tomllib.loads(objects["ConfigMap", "tokenwire-models"]["data"]["models.toml"]) == {
        "org/first": {"revision": "v1"},
        "second": {
            "revision": "v2",
            "trust_remote_code": True,
            "chat_template": "/templates/second.jinja",
            "reply_format": "hermes",
        },
        "org/third": {"served_model_name": "third"},
    }


def test_each_models_objects_select_its_engines_and_no_other_pod(objects):
    pods = {
        name: objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        for name in names_of(objects, "Deployment")
    }
    for name in (FIRST, SECOND):
        for selector in (
            objects["Deployment", name]["spec"]["selector"]["matchLabels"],
            objects["Service", name]["spec"]["selector"],
            objects["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"],
            objects["NetworkPolicy", name]["spec"]["podSelector"]["matchLabels"],
        ):
            assert [pod for pod in pods if selector.items() <= pods[pod].items()] == [name]
        assert objects["ScaledObject", name]["spec"]["scaleTargetRef"]["name"] == name
        assert re.search("/checkpoints", str(container_of(objects, name)["volumeMounts"]))
        assert re.search("ADMIN_KEY|DEV_MODE", str(container_of(objects, name)["env"]))


def test_names_are_valid_distinct_and_the_same_in_any_order():
    names = ["a/Model", "b/Model", "a/model", "모델", "/models/7B/", "x" * 99 + "1", "x" * 99 + "2"]
    models = [{"model": name, "engine": {"replicas": 0}} for name in names]
    auth = {"existingSecret": "keys", "existingEngineSecret": "engine"}
    one, other = (
        render_values({"models": each, "auth": auth}, release="r" * 53)
        for each in (models, models[::-1])
    )
    assert one == other
    assert len(names_of(one, "Service")) == len(names) + 3
    assert all(re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", name) for _, name in one)
    assert (
        sum(one["Deployment", name]["spec"]["replicas"] for name in names_of(one, "Deployment"))
        == 3
    )


@pytest.mark.parametrize("name", ["tokenwire", FIRST, SECOND, "tokenwire-valkey"])
def test_what_a_cluster_adds_reaches_every_pod(objects, name):
    deployment, pod = objects["Deployment", name]["spec"], pod_of(objects, name)
    metadata, container = deployment["template"]["metadata"], container_of(objects, name)
    assert metadata["labels"]["cost-centre"] == "4711"
    assert "cost-centre" not in deployment["selector"]["matchLabels"]
    assert metadata["annotations"]["sidecar.istio.io/inject"] == "false"
    assert pod["priorityClassName"] == "serving" and "nodeAffinity" in pod["affinity"]
    assert container["envFrom"] == [{"secretRef": {"name": "tracing"}}]
    assert pod["volumes"][-1]["name"] == container["volumeMounts"][-1]["name"] == "templates"
    assert objects["Service", name]["metadata"]["annotations"] == {"owner": "1"}
    account = objects["ServiceAccount", pod["serviceAccountName"]]["metadata"]
    assert account["annotations"] == {"role": "second" if name == SECOND else "reader"}


def test_an_account_that_exists_is_used_and_not_created():
    objects = render("--set", "gateway.serviceAccount.name=own")
    assert pod_of(objects, "tokenwire")["serviceAccountName"] == "own"
    assert not names_of(objects, "ServiceAccount")


def test_prometheus_reaches_each_kind_of_engine_with_no_key(objects):
    prometheus = {"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}
    for name, number in ((FIRST, 8000), (SECOND, 9090)):
        monitor, service = objects["ServiceMonitor", name]["spec"], objects["Service", name]
        (endpoint,) = monitor["endpoints"]
        assert endpoint.keys() == {"port", "relabelings"}
        assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert {"name": endpoint["port"], "port": number} in service["spec"]["ports"]
        rules = objects["NetworkPolicy", name]["spec"]["ingress"]
        assert [r["ports"] for r in rules if prometheus in r["from"]] == [[{"port": number}]]


def test_null_removes_a_default_list_from_one_model():
    models = [{"model": "a", "engine": {"args": None, "tolerations": None, "env": None}}]
    objects = render_values({"model": "a", "models": models, "engine": {"args": ["--own"]}})
    assert "--own" not in container_of(objects, "tokenwire-engines")["args"]
    assert not pod_of(objects, "tokenwire-engines")["tolerations"]


def test_values_stay_text_and_args_may_name_variables():
    texts = ["$(unset) $b", '{"$ref": "#/a"}', "a: b\n- 'c' {{ d }}", "no", ""]
    from_secret = ["--admin-key", "$(ADMIN_KEY)"]
    team = {"keys": ['a"\\\n😀<'], "requests_per_minute": 10_000_000}
    objects = render_values(
        {
            "models": [{"model": "$(VLLM_API_KEY)$$", "servedName": 'x"] $(HF_HOME)'}],
            "engine": {"args": [*texts, "$(OWN)$(HF_HOME)"], "env": [{"name": "OWN", "value": 7}]},
            "gateway": {"args": from_secret, "envFrom": [{"secretRef": {"name": "keys"}}]},
            "teams": {"definitions": {'r&d "a.b"': team}},
        }
    )
    (name,) = names_of(objects, "Deployment") - {"tokenwire", "tokenwire-valkey"}
    container = container_of(objects, name)
    env = {entry["name"]: entry.get("value", "a key") for entry in container["env"]}
    args = [expand(arg, env) for arg in container["args"]]
    assert args[0] == "$(VLLM_API_KEY)$$" and args[-6:] == [*texts, "7/models"]
    assert container_of(objects, "tokenwire")["args"] == from_secret
    assert '--served-model-name=x"] $(HF_HOME)' in args
    teams = data_of(objects, "Secret", "tokenwire-teams")["teams.toml"]
    assert tomllib.loads(teams) == {'r&d "a.b"': team}


@pytest.mark.parametrize(
    ("addresses", "host"), [("00000000000000000000000000000001 lo\n", "::"), (None, "0.0.0.0")]
)
def test_stock_vllm_is_given_an_address_that_its_kernel_has(objects, tmp_path, addresses, host):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    if addresses:
        (tmp_path / "if_inet6").write_text(addresses)
    command = container_of(objects, FIRST)["command"]
    command = [expand(word, {}).replace("/proc/net", str(tmp_path)) for word in command]
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    given = subprocess.check_output([*command, "a *", "$(b)"], env=env, text=True)
    assert given.splitlines() == ["serve", "a *", "--host", host, "$(b)"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("models: [{model: a}, {model: b, servedName: a}]", 'served as "a"'),
        ("models: [{model: a, engine: {replica: 2}}]", "replica"),
        ("models: [{model: a}, {model: b, engine: {kind: none}}]", "models[1].engine.upstreams"),
        ("{models: [{model: a}], engine: {args: [--served-model-name, b]}}", "servedName"),
        ("{models: [{model: a}], gateway: {args: [--chat-template=t]}}", "--chat-template"),
        ("gateway: {podLabels: {app.kubernetes.io/component: engine}}", "podLabels"),
        ("teams: {existingSecret: a, definitions: {b: {keys: [c]}}}", "not both"),
        ("monitoring: {serviceMonitor: true, engines: true}", "metricsFrom"),
    ],
)
def test_values_that_could_not_work_are_refused(values, named):
    with pytest.raises(AssertionError, match=re.escape(named)):
        render_values(yaml.safe_load(values))


def test_a_gateway_serves_the_models_and_follows_its_secrets(stack, tmp_path, toy_folder, toy):
    """All of it is on IPv6, where loopback has that."""
    address, host = ("::1", "[::1]") if HAS_IPV6 else ("127.0.0.1", "127.0.0.1")
    (tmp_path / "own.jinja").write_text("own{% for m in messages %}{{ m.content }}{% endfor %}")
    models = [
        {"model": "org/a", "tokenizer": str(toy_folder)},
        {
            "model": "org/b",
            "servedName": "b",
            "tokenizer": str(toy_folder),
            "chatTemplate": str(tmp_path / "own.jinja"),
        },
    ]

    def with_team(key):
        teams = {"definitions": {"research": {"keys": [key], "models": ["b"]}}}
        return render_values({"models": models, "teams": teams, "auth": {"reload": True}})

    def listed(key):
        reply = gateway.http.get("/v1/models", headers={"authorization": f"Bearer {key}"})
        return sorted(card["id"] for card in reply.json().get("data", ()))

    objects, port, engines = with_team("old"), free_port(), {}
    secrets = data_of(objects, "Secret", "tokenwire")
    swaps = mount(objects, "tokenwire", tmp_path) | {
        "tokenwire-valkey.default.svc:6379": f"{host}:{start_valkey(stack, objects, address).port}",
        "tokenwire-peers.default.svc": host,
        "8080": port,
    }
    services = sorted(names_of(objects, "Deployment") - {"tokenwire", "tokenwire-valkey"})
    for name, service in zip(("org/a", "b"), services, strict=True):
        engine = stack.enter_context(ScriptedVllm(toy_folder, toy, host=address))
        engine.key, engine.names, engines[name] = secrets["engine-key"], [name], engine
        swaps[f"{service}.default.svc:8000"] = f"{host}:{engine.port}"
    gateway = stack.enter_context(start(objects, "tokenwire", port, swaps, address=address)).ready()
    eventually(lambda: gateway.metric("tokenwire_engine_up") == 2)
    assert (listed(secrets["api-key"]), listed("old")) == (["b", "org/a"], ["b"])

    key = {"authorization": "Bearer old"}
    assert generate(gateway, key, model="b", prompt=[5], max_tokens=3).ids == chain([5], 3)
    chat = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    path = "/conversations/c/v1/chat/completions"
    gateway.http.post(path, json=chat, headers=key).raise_for_status()
    assert toy.decode(engines["b"].last["token_ids"]) == "ownHi"

    rotated = with_team("new")
    assert rotated["Deployment", "tokenwire"] == objects["Deployment", "tokenwire"]
    mount(rotated, "tokenwire", tmp_path)
    api_key = data_of(rotated, "Secret", "tokenwire")["api-key"]
    eventually(lambda: listed("new") and listed(api_key))
    assert listed("old") == listed(secrets["api-key"]) == []
