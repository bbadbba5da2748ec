"""Runs a rendered pod's container on loopback, doing what the kubelet would."""

import base64
import os
import re
from pathlib import Path

from harness.servers import BIN, Process, eventually, free_port
from tests.deploy.rendering import pod_of

_EVERY_ADDRESS = re.compile(r"^(::|\* -::\*)$|(?<=host=)(::|0\.0\.0\.0)")


def expand(text, env):
    """Kubernetes' rule for arguments and variables: $$ is $, and $(NAME) is a variable that exists."""
    return re.sub(r"\$\$|\$\((.*?)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


def data_of(objects, kind, name):
    data = objects[kind, name]["data"]
    return {k: base64.b64decode(v).decode() for k, v in data.items()} if kind == "Secret" else data


def mount(objects, name, folder):
    """Writes or swaps the pod's Secrets and ConfigMaps under `folder`. Gives each mount's place."""
    pod, places = pod_of(objects, name), {}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for each in pod["containers"][0]["volumeMounts"]:
        volume, place = volumes[each["name"]], folder / each["name"]
        if source := volume.get("secret"):
            data = data_of(objects, "Secret", source["secretName"])
        elif source := volume.get("configMap"):
            data = data_of(objects, "ConfigMap", source["name"])
        else:
            continue
        assert "subPath" not in each
        version = place / f"..{len(list(place.glob('*')))}"
        version.mkdir(parents=True)
        (place / "..new").symlink_to(version.name)
        for item in source.get("items") or [{"key": key, "path": key} for key in data]:
            (version / item["path"]).write_text(data[item["key"]])
            if not (place / item["path"]).is_symlink():
                (place / item["path"]).symlink_to(Path("..data", item["path"]))
        (place / "..new").replace(place / "..data")
        places[each["mountPath"]] = place
    return places


def start(objects, name, port, swaps, more_env=None, address="127.0.0.1"):
    """`swaps` stand in for what only a cluster has, and `address` for all of the pod's."""
    (container,) = pod_of(objects, name)["containers"]
    metrics_port, env = free_port(), {}

    def local(text):
        if text == "9090":
            return str(metrics_port)
        text = _EVERY_ADDRESS.sub(address, expand(text, env))
        olds = "|".join(map(re.escape, swaps))
        return re.sub(olds, lambda match: str(swaps[match[0]]), text)

    for entry in container["env"]:
        if "value" in entry:
            env[entry["name"]] = local(entry["value"])
        elif secret := entry["valueFrom"].get("secretKeyRef"):
            env[entry["name"]] = data_of(objects, "Secret", secret["name"])[secret["key"]]
        else:
            env[entry["name"]] = address
    env.pop("HF_HOME", None)
    env["PATH"] = f"{BIN}:{os.environ['PATH']}"
    command = list(map(local, container["command"] + container["args"]))
    host = f"[{address}]" if ":" in address else address
    process = Process(command, port, env | (more_env or {}), host)
    process.env = env
    process.metrics_url = f"http://{host}:{metrics_port}/metrics"
    return process


def start_valkey(stack, objects, address="127.0.0.1"):
    port = free_port()
    valkey = start(objects, "tokenwire-valkey", port, {"6379": port}, address=address)
    stack.enter_context(valkey)
    eventually(lambda: "Ready to accept" in valkey.log or valkey.process.poll() is not None)
    assert valkey.process.poll() is None, valkey.log
    return valkey
