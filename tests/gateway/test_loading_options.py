"""`--revision` and `--trust-remote-code`, and what fails before any weights load."""

import asyncio
import sys
from types import SimpleNamespace

import pytest
import transformers.utils
from transformers import AutoTokenizer

from detok import Tokenizer
from gateway import cli
from gateway.engines.model_info import ModelInfo, load_tokenizer
from gateway.errors import StartupError
from gateway.server.assembly import Gateway
from gateway.serving import startup
from gateway.settings import Settings
from harness.servers import tokenwire
from tests.support.sse import generate
from tests.support.tiktoken_folders import small_folder

EACH_DIGIT = r"\p{N}|\P{N}+"


class WeightsLoadError(Exception):
    """Carries the options with which the weights would have been loaded."""


@pytest.fixture(params=["local", "vllm"])
def start(request, monkeypatch):
    """Starts an own engine as far as its weights."""

    def load_weights(*arguments, **options):
        raise WeightsLoadError(options or arguments[0].tokenizer_options)

    def configure(model, tokenizer, words, **options):
        return SimpleNamespace(tokenizer_source=model, tokenizer_options=options)

    local = SimpleNamespace(LocalEngine=None, LocalModel=load_weights)
    monkeypatch.setitem(sys.modules, "gateway.engines.local", local)
    monkeypatch.setitem(sys.modules, "gateway.engines.local_model", local)
    monkeypatch.setattr(startup.installed, "check_version", lambda: None)
    monkeypatch.setattr(startup, "check_environment", lambda _: None)
    monkeypatch.setattr(startup, "CoreConfig", configure)
    monkeypatch.setattr(startup, "Core", load_weights)

    async def run(settings):
        gateway = Gateway(settings)
        gateway.request_log.close()
        await gateway.host.run_engines([])

    return lambda model, **options: asyncio.run(
        run(Settings(model=str(model), engine=request.param, **options))
    )


def test_the_options_reach_the_weights(start, toy_folder):
    with pytest.raises(WeightsLoadError) as reached:
        start(toy_folder, revision="v2", trust_remote_code=True)
    assert reached.value.args == ({"revision": "v2", "trust_remote_code": True},)


def test_what_needs_no_weights_fails_before_them(start, toy_folder, tmp_path):
    (template := tmp_path / "broken.jinja").write_text("{% if %}")
    with pytest.raises(StartupError, match="--chat-template"):
        start(toy_folder, chat_template=template)
    with pytest.raises(StartupError, match="--reply-format"):
        start(toy_folder, reply_format="no-such-format")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        start(small_folder(tmp_path, pattern=EACH_DIGIT))
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": []}')
    with pytest.raises(StartupError, match="--tokenizer"):
        start(tmp_path)


def test_every_file_is_read_at_the_revision(monkeypatch, toy_folder):
    revisions = []

    def recorded(function):
        return lambda *a, **options: (
            revisions.append(options["revision"]) or function(*a, **options)
        )

    monkeypatch.setattr(transformers.utils, "cached_file", recorded(transformers.utils.cached_file))
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", recorded(AutoTokenizer.from_pretrained))
    options = Settings(revision="v2").load_options
    load_tokenizer(str(toy_folder), options)
    ModelInfo(names=["toy"], root="toy", context_length=9).read_files([str(toy_folder)], options)
    assert revisions == ["v2"] * 5


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A folder whose tokenizer needs its code, which transformers copies before it runs it."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    return small_folder(tmp_path, pattern=EACH_DIGIT)


def test_a_gateway_of_upstreams_may_trust_a_tokenizers_code(new_engine, own_code, tmp_path):
    engine = new_engine()
    engine.tokenizer = Tokenizer.load(own_code, trust_remote_code=True, speed_up=False)
    engine.script = [257, 258]
    options = ("--upstream", engine.url, "--tokenizer", own_code, "--trust-remote-code")
    with tokenwire(*map(str, options), env={"HF_MODULES_CACHE": str(tmp_path / "m")}) as gateway:
        assert generate(gateway.ready(), prompt="12").text == "ab"


def test_the_tokens_command_takes_the_options(own_code, monkeypatch, capsys):
    monkeypatch.setattr(cli, "_hide_torch", lambda: None)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(sys, "argv", ["tokenwire", "tokens", "--model", str(own_code), "12"])
    with pytest.raises(SystemExit, match="--trust-remote-code"):
        cli.main()
    sys.argv += ["--trust-remote-code", "--revision", "v2"]
    cli.main()
    assert "2 ids: '12'" in capsys.readouterr().out
