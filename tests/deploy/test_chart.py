import base64
import json
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import redis
import yaml

from gateway.settings import Settings
from harness.prefix_cache import PrefixCache
from harness.scripted import chain, chained, paced
from harness.servers import FORK_CORE, eventually, free_port, standin
from tests.deploy.pods import start, start_valkey
from tests.deploy.rendering import AUTOSCALED, CHART, MODELS, render, run, scaled_object
from tests.support.responses import checked_events
from tests.support.sse import Streamed, generate, read_events, refusal

pytestmark = pytest.mark.tools

EVERYTHING = ("--values", Path(__file__).with_name("everything.yaml"))
OUTSIDE = ("--set", "engine.kind=none,engine.upstreams={http://a:8000},auth.existingSecret=keys")


@pytest.mark.parametrize(
    "options",
    [(), EVERYTHING, OUTSIDE, MODELS],
    ids=["defaults", "everything", "no engines", "models"],
)
def test_an_api_server_takes_it(cluster, options):
    run("helm", "lint", "--strict", CHART, *options)
    objects = render(*options)
    cluster(
        "kubectl", "apply", "--dry-run=server", "-f", "-", stdin=yaml.dump_all(objects.values())
    )
    rest = yaml.dump_all(  # vLLM's image runs as root.
        each for each in objects.values() if "engine" not in each["metadata"]["labels"].values()
    )
    assert (
        "PodSecurity"
        not in cluster("kubectl", "apply", "--dry-run=server", "-f", "-", stdin=rest).stderr
    )


def test_the_key_is_kept_across_upgrades(cluster):
    def key():
        return json.loads(
            cluster("kubectl", "get", "secret", "kept-tokenwire", "-o", "json").stdout
        )["data"]

    cluster("helm", "install", "kept", CHART, "--set", "model=one/model")
    first = key()
    cluster("helm", "upgrade", "kept", CHART, "--set", "model=other/model")
    assert key() == first and len(set(first.values())) == 3


def test_an_api_server_takes_the_autoscaler_that_keda_would_make(cluster):
    spec = scaled_object("--set", "engine.replicas=2,engine.autoscaling.scaleDownMinutes=60")
    config = spec["advanced"]["horizontalPodAutoscalerConfig"]
    autoscaler = {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": config["name"]},
        "spec": {
            "scaleTargetRef": spec["scaleTargetRef"],
            "minReplicas": spec["minReplicaCount"],
            "maxReplicas": spec["maxReplicaCount"],
            "behavior": config["behavior"],
        },
    }
    command = ("kubectl", "create", "--dry-run=server", "-o", "json", "-f", "-")
    taken = json.loads(cluster(*command, stdin=json.dumps(autoscaler)).stdout)["spec"]
    assert (taken["minReplicas"], taken["maxReplicas"]) == (2, 4)
    assert taken["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 3600


def test_an_upgrade_leaves_the_number_of_engines_alone(cluster):
    engines = "deployment/scaled-tokenwire-engines"

    def upgrade(values):
        cluster("helm", "upgrade", "--install", "scaled", CHART, "--set", values)
        return int(cluster("kubectl", "get", engines, "-o", "jsonpath={.spec.replicas}").stdout)

    assert upgrade("engine.replicas=3") == 3
    assert upgrade(f"{AUTOSCALED},engine.replicas=2") == 3
    cluster("kubectl", "scale", engines, "--replicas", 4)
    assert upgrade(f"{AUTOSCALED},engine.replicas=2,model=other/model") == 4
    assert "replicas" not in render("--set", AUTOSCALED)["Deployment", "tokenwire-engines"]["spec"]


def test_engines_run_on_through_an_upgrade_and_into_a_list_of_models(cluster):
    def upgrade(*options):
        cluster("helm", "upgrade", "--install", "grown", CHART, *options)
        ours = "app.kubernetes.io/instance=grown,app.kubernetes.io/component=engine"
        items = json.loads(cluster("kubectl", "get", "deploy", "-l", ours, "-o", "json").stdout)
        return [item["spec"] for item in items["items"]]

    (first,) = upgrade("--set", "model=org/a,revision=v1,engine.host=0.0.0.0")  # As it used to be.
    models = "models[0].model=org/b,models[1].model=org/a"
    both = upgrade("--set", f"model=org/a,revision=v1,{models}")
    (added,) = (each["template"]["spec"]["containers"][0] for each in both if each != first)
    assert first in both and not {"0.0.0.0", "--revision=v1"} & set(added["args"])


@pytest.mark.parametrize("wrong", ["gateway.replica=3", "engine.kind=other", "engine.kind=none"])
def test_wrong_values_are_refused(wrong):
    with pytest.raises(AssertionError, match=r"replica|kind"):
        render("--set", wrong)


def test_large_numbers_reach_the_engine_as_integers():
    pod = render(*EVERYTHING)["Deployment", "tokenwire-engines"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"][-2:] == ["--max-model-len", "1048576"]


def test_routes_outlast_a_hold():
    objects = render(*EVERYTHING)
    annotations = objects["Ingress", "tokenwire"]["metadata"]["annotations"]
    seconds = int(annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"])
    assert seconds > 2 * Settings().max_hold
    rules = objects["HTTPRoute", "tokenwire"]["spec"]["rules"]
    assert [rule["timeouts"] for rule in rules] == [{"request": "0s"}] * 2


def test_stock_engines_count_cached_tokens():
    pod = render()["Deployment", "tokenwire-engines"]["spec"]["template"]["spec"]
    assert "--enable-prompt-tokens-details" in pod["containers"][0]["args"]


def test_alerts_and_dashboard(new_engine, new_gateway, tmp_path):
    objects = render(*EVERYTHING)
    rules = objects["PrometheusRule", "tokenwire"]["spec"]
    dashboard = json.loads(objects["ConfigMap", "tokenwire-dashboard"]["data"]["tokenwire.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    (trigger,) = objects["ScaledObject", "tokenwire-engines"]["spec"]["triggers"]
    queries.append(trigger["metadata"]["query"])
    as_rules = [
        {"record": f"q{i}", "expr": q.replace("$__rate_interval", "5m")}
        for i, q in enumerate(queries)
    ]
    rules["groups"].append({"name": "dashboard", "rules": as_rules})
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")

    (tmp_path / "teams.toml").write_text('[research]\nkeys = ["k"]\nrequests_per_minute = 1')
    gateway = new_gateway([new_engine(cache=PrefixCache(1024))], "--teams", tmp_path / "teams.toml")
    key = {"authorization": "Bearer k"}
    generate(gateway, key, prompt="a", max_tokens=2)
    eventually(lambda: "\ntokenwire_working_set_ratio{" in gateway.metrics())
    exposed = gateway.metrics()
    run("promtool", "check", "metrics", stdin=exposed)
    used = set(re.findall(r"(\w+)\{namespace", json.dumps(rules)))
    assert len(used) > 8 and used <= set(re.findall(r"^\w+", exposed, re.MULTILINE))
    for metric, selector in re.findall(r"(\w+)\{(namespace.*?)\}", " ".join(queries)):
        for label in {"team", "model"} & set(re.findall(r"(\w+)=", selector)):
            assert re.search(rf"^{metric}\{{.*\b{label}=", exposed, re.MULTILINE)

    ask = {"prompt": "a", "max_tokens": 1}
    eventually(lambda: gateway.http.post("/v1/generate", json=ask, headers=key).status_code == 429)
    (refusals,) = (re.search(r'outcome=~"(.*?)"', q)[1] for q in queries if "outcome=~" in q)
    eventually(lambda: re.search(f'outcome="({refusals})".*team="research"', gateway.metrics()))


def test_the_rendered_gateways_run(new_engine, stack, toy_folder):
    objects, engine, port = render("--set", f"model={toy_folder}"), new_engine(), free_port()
    engine.key = base64.b64decode(objects["Secret", "tokenwire"]["data"]["engine-key"]).decode()
    engine.script = lambda body: paced(chained(body), 0.01)
    swaps = {
        "tokenwire-valkey.default.svc:6379": f"127.0.0.1:{start_valkey(stack, objects).port}",
        "tokenwire-engines.default.svc:8000": f"localhost:{engine.port}",
        "tokenwire-peers.default.svc": "localhost",
        "8080": port,
    }
    one, two = (
        stack.enter_context(start(objects, "tokenwire", port, swaps, address=host)).ready()
        for host in ("127.0.0.1", "127.0.0.2")
    )
    body = {"prompt": [5], "max_tokens": 9, "resumable": True}
    refusal(one.http.post("/v1/generate", json=body), 401)
    key = {"authorization": f"Bearer {one.env['TOKENWIRE_API_KEY']}"}
    with one.http.stream("POST", "/v1/generate", json=body, headers=key) as first:
        list(islice(read_events(first), 1))
    with two.http.stream("GET", first.headers["location"]) as again:
        assert Streamed.of(read_events(again)).ids == chain([5], 9)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    one.http.post("/conversations/a/v1/chat/completions", json=chat, headers=key).raise_for_status()
    assert len(two.http.get("/conversations/a", headers=key).json()["branches"]) == 1
    ask = {"input": "Hi", "max_output_tokens": 4, "background": True}
    path = "/v1/responses/" + one.http.post("/v1/responses", json=ask, headers=key).json()["id"]
    last = checked_events(two.http.get(f"{path}?stream=true", headers=key).content)[-1]
    assert last["response"]["usage"]["output_tokens"] == 4
    assert two.http.get(path, headers=key).json() == last["response"]
    assert (
        one.metric("tokenwire_engine_up") == 1 and "tokenwire_" not in one.http.get("/metrics").text
    )


def test_valkey_is_closed_and_bounded(stack):
    objects = render("--set", "valkey.existingSecret=own,valkey.memoryMiB=16")
    password = "a/b+c@d#e%41 $f'\"\n"  # With the newline that `echo` leaves in a Secret.
    objects["Secret", "own"] = {"data": {"password": base64.b64encode(password.encode())}}
    url = f"redis://127.0.0.1:{start_valkey(stack, objects).port}"
    with pytest.raises(redis.AuthenticationError), redis.from_url(url) as stranger:
        stranger.ping()

    client = stack.enter_context(redis.from_url(Settings(store=url, store_password=password).store))
    for command in ("FLUSHALL", "CONFIG SET maxmemory 0", "GET other"):
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command(*command.split())
    with pytest.raises(redis.exceptions.OutOfMemoryError):
        for number in range(17):
            client.set(f"tokenwire:{number}", bytes(1 << 20), ex=60)
    assert client.exists("tokenwire:0") and client.info("memory")["maxmemory"] == 16 << 20

    (container,) = objects["Deployment", "tokenwire-valkey"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["resources"]["limits"] == {"memory": "280Mi"}
    (rule,) = objects["NetworkPolicy", "tokenwire-valkey"]["spec"]["ingress"]
    gateways = objects["Deployment", "tokenwire"]["spec"]["selector"]
    assert rule == {"ports": [{"port": 6379}], "from": [{"podSelector": gateways}]}


@pytest.mark.parametrize(
    ("values", "stores"),
    [
        ("conversations.store=redis://own", ["redis://own"]),
        ("conversations.existingSecret=own", [None]),
        ("gateway.env[0].name=TOKENWIRE_STORE,gateway.env[0].value=redis://own", ["redis://own"]),
        ("gateway.args={--store,redis://own}", []),
        ("gateway.replicas=1", []),
        ("valkey.enabled=false", ["none"]),
    ],
)
def test_valkey_runs_only_where_it_is_needed(values, stores):
    objects = render("--set", values)
    (gateway,) = objects["Deployment", "tokenwire"]["spec"]["template"]["spec"]["containers"]
    assert [e.get("value") for e in gateway["env"] if "STORE" in e["name"]] == stores
    assert not [name for _, name in objects if "valkey" in name]


def test_own_keys_give_the_same_objects_each_time():
    own = ("--set", "auth.existingSecret=keys,auth.existingEngineSecret=engine")
    objects = render(*own)
    assert ("Deployment", "tokenwire-valkey") in objects and render(*own) == objects
    assert render(*own, "--set", "valkey=null") == objects  # As `--reuse-values` may leave it.


def metrics_readers(objects, name):
    rules = objects["NetworkPolicy", name]["spec"]["ingress"]
    return [
        peer
        for rule in rules
        if any(p["port"] <= 9090 <= p.get("endPort", p["port"]) for p in rule["ports"])
        for peer in rule.get("from") or ["anyone"]
    ]


def test_metrics_are_private():
    objects = render("--set", "engine.kind=tokenwire,service.type=LoadBalancer")
    assert (
        metrics_readers(objects, "tokenwire") == metrics_readers(objects, "tokenwire-engines") == []
    )
    assert [port["targetPort"] for port in objects["Service", "tokenwire"]["spec"]["ports"]] == [
        "http"
    ]

    objects = render(
        *EVERYTHING, "--set", "networkPolicy.metricsFrom[0].podSelector.matchLabels.a=b"
    )
    monitoring = {"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}
    named = {"podSelector": {"matchLabels": {"a": "b"}}}
    assert metrics_readers(objects, "tokenwire") == [named, monitoring]
    assert metrics_readers(objects, "tokenwire-engines") == [monitoring]
    assert "metrics" not in str([objects[kind, "tokenwire"] for kind in ("Ingress", "HTTPRoute")])


def test_a_service_monitor_can_reach_its_port():
    objects = render("--set", "monitoring.serviceMonitor=true")
    (endpoint,) = objects["ServiceMonitor", "tokenwire"]["spec"]["endpoints"]
    ports = objects["Service", "tokenwire-peers"]["spec"]["ports"]
    assert {"name": endpoint["port"], "port": 9090} in ports
    assert metrics_readers(objects, "tokenwire") == [{"namespaceSelector": {}}]


def test_a_hung_vllm_is_restarted_and_a_paused_one_is_not(new_engine):
    pod = render()["Deployment", "tokenwire-engines"]["spec"]["template"]["spec"]
    _, *arguments, port = pod["containers"][0]["livenessProbe"]["exec"]["command"]
    engine = new_engine()

    def is_alive():
        command = [sys.executable, *arguments, str(engine.port)]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert port == "8000" and is_alive()
    engine.paused = True
    assert is_alive()
    engine.paused, engine.core_frozen, engine.probe_timeout = False, True, 0.1
    assert not is_alive()
    engine.stop()
    assert not is_alive()


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["vllm", "tokenwire"])
def test_the_rendered_engine_serves_the_rendered_gateway(stack, kind):
    objects = render("--set", f"engine.kind={kind},training.enabled=true")
    back, front = free_port(), free_port()
    swaps = {"tokenwire-engines.default.svc": "localhost"}
    env = standin() | (FORK_CORE if kind == "vllm" else {})
    stack.enter_context(
        start(objects, "tokenwire-engines", back, swaps | {"8000": back}, env)
    ).ready()
    swaps |= {":8000": f":{back}", ":8080": f":{front}"}
    gateway = stack.enter_context(
        start(objects, "tokenwire", front, swaps, {"TOKENWIRE_PORT": str(front)})
    ).ready()
    key = {"authorization": f"Bearer {gateway.env['TOKENWIRE_API_KEY']}"}
    assert generate(gateway, key, prompt=[500, 501], max_tokens=3).ids == [500, 501, 500]
    admin = {"authorization": f"Bearer {gateway.env['TOKENWIRE_ADMIN_KEY']}"}
    assert gateway.http.post("/pause?mode=keep", headers=admin).json()["status"] == "paused"


def test_controls_are_off_unless_asked_for_and_never_open():
    assert not re.search("ADMIN_KEY|DEV_MODE|admin-key", str(render()))
    with pytest.raises(AssertionError, match="take no key"):
        render("--set", "training.enabled=true,networkPolicy.enabled=false")


@pytest.mark.parametrize("kind", ["vllm", "tokenwire"])
def test_revision_and_trust_reach_engines_and_gateways(kind):
    objects = render("--set", f"engine.kind={kind},revision=v2,trustRemoteCode=true")
    (engine,), (gateway,) = (
        objects["Deployment", name]["spec"]["template"]["spec"]["containers"]
        for name in ("tokenwire-engines", "tokenwire")
    )
    assert engine["args"][-2:] == ["--revision=v2", "--trust-remote-code"]
    assert {"name": "TOKENWIRE_REVISION", "value": "v2"} in gateway["env"]
    assert {"name": "TOKENWIRE_TRUST_REMOTE_CODE", "value": "true"} in gateway["env"]
