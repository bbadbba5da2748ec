"""The gateway as users get it: a wheel, a git URL, and the image. None of them has torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.scripted import chain
from harness.servers import ROOT, Process, free_port
from tests.support.sse import generate

pytestmark = pytest.mark.tools

UV = (sys.executable, "-m", "uv", "--quiet")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()


def check_it_serves(command, engine, toy):
    port = free_port()
    options = ["--upstream", engine.url, "--host", "127.0.0.1", "--port", port]
    with Process([*command, *options], port) as gateway:
        reply = generate(gateway.ready(), prompt=[5], max_tokens=4)
        assert (reply.ids, reply.text) == (chain([5], 4), toy.decode(chain([5], 4)))
        tools = [{"type": "function", "function": {"name": "f"}}]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 1}
        assert gateway.http.post("/v1/chat/completions", json=chat).status_code == 200
        for path in ("/static/playground.js", "/static/swagger-ui-bundle.js", "/openapi.json"):
            assert gateway.status(path) == 200


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout(tmp_path, monkeypatch, new_engine, toy, source):
    monkeypatch.chdir(tmp_path)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(*UV, "venv", "--python", sys.executable, "venv")
    run(*UV, "pip", "install", "--python", "venv", "-c", ROOT / "constraints.txt", package)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    check_it_serves([tmp_path / "venv/bin/tokenwire", "serve"], new_engine(), toy)


def test_the_gateway_image(tmp_path, new_engine, toy, toy_folder, stack):
    stack.callback(shutil.rmtree, tmp_path, ignore_errors=True)
    run("bash", ROOT / ".ci/image", tmp_path)
    store = ("--root", tmp_path / "storage", "--runroot", tmp_path / "run")
    buildah = ("buildah", *store, "--storage-driver", "vfs")
    config = json.loads(run(*buildah, "inspect", "--type", "image", "gateway"))["OCIv1"]["config"]
    root = Path(run(*buildah, "mount", "gateway"))
    size = int(run("du", "-sb", root).split()[0])
    print(f"The image holds {size / 1e6:.0f} MB.")
    assert size < 400e6  # Its base is smaller than Python's slim image.

    shutil.copytree(toy_folder, root / "model").chmod(0o755)
    inside = (*buildah, "run", "--isolation", "chroot", "gateway", "--")
    assert run(*inside, "id", "-u") == "65532"
    assert not run(*inside, "find", "/opt", "/usr", "-writable", "-type", "d")
    command = [*inside, *config["Entrypoint"], "/model"]
    check_it_serves(command, new_engine(), toy)
