import contextlib
import gc
import math
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import openai
import pytest
from hypothesis import HealthCheck, settings

from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import MODEL, PATIENT, allow_forking, eventually, tokenwire
from tests.support.toy import make_toy_model

pytest.register_assert_rewrite("tests.support.contract", "tests.gateway.weights.fleet")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
allow_forking()
# torch's threads spin while they wait for each other, which is very slow on busy cores.
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(20_000)  # As the gateway does. Imports make many objects, and few cycles.
if not find_spec("vllm"):  # transformers imports torch wherever it finds it, which takes seconds.
    sys.modules["torch"] = None

LONGEST_GROUPS = [
    "test_installs", "test_grpo", "test_controls", "test_sampling", "test_real_health", "local",
    "tokenizers", "test_parallel", "test_chart", "each_way", "test_front_end", "test_core",
    "test_clients",
]  # fmt: skip


def pytest_xdist_auto_num_workers(config):
    """Many tests mostly wait, so more workers than cores help. Named files run without workers."""
    return 0 if any(".py" in argument for argument in config.args) else 4


def group_of(item):
    """Tests that share something costly to load or start go to one worker."""
    if mark := item.get_closest_marker("xdist_group"):
        return mark.args[0]
    if "local" in item.fixturenames:
        return "local"
    if "own_engine" in item.fixturenames:
        return "each_way"
    if item.get_closest_marker("vllm") or item.get_closest_marker("tools"):
        return item.path.stem
    if "load" in item.fixturenames or "smollm2" in item.name:
        return "tokenizers"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Long groups go first and single tests last, so that all workers end at about the same time."""
    for item in items:
        if group := group_of(item):
            item.add_marker(pytest.mark.xdist_group(group))
    yield
    places = {group: place for place, group in enumerate(LONGEST_GROUPS)} | {None: math.inf}
    items.sort(key=lambda item: places.get(group_of(item), len(LONGEST_GROUPS)))


def pytest_collection_finish():
    """Or a full collection would walk every module, and stall a test that times its event loop."""
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of outside test data: tokenizers, detok-cases.jsonl, client-requests.jsonl."""
    return Path(os.environ["TOKENWIRE_TEST_DATA"])


@pytest.fixture(scope="session")
def load():
    return cache(Tokenizer.load)


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    return make_toy_model(tmp_path_factory.mktemp("toy"), top_p=0.9)


@pytest.fixture(scope="session")
def toy(toy_folder):
    return Tokenizer.load(toy_folder)


@pytest.fixture(scope="session")
def ids(toy):
    return lambda text: toy.encode(text, add_special_tokens=False)


@pytest.fixture(scope="session")
def _pair(toy_folder, toy):
    with ScriptedVllm(toy_folder, toy) as engine:
        with tokenwire("--upstream", engine.url, *PATIENT) as gateway:
            yield engine, gateway.ready()
            assert "Traceback" not in gateway.log


@pytest.fixture
def engine(_pair):
    """The scripted engine behind `gateway`. No test may leave a request in it."""
    _pair[0].reset()
    yield _pair[0]
    eventually(lambda: _pair[0].running == 0)


@pytest.fixture
def gateway(_pair, engine):
    return _pair[1].ready()  # The last test may have had its engine ejected.


@pytest.fixture
def sdk(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_engine(stack, toy_folder, toy):
    return lambda **options: stack.enter_context(ScriptedVllm(toy_folder, toy, **options))


@pytest.fixture
def new_gateway(stack):
    """Starts a gateway over some engines, and waits until all of them are in its pool."""

    def start(engines, *arguments, **options):
        upstreams = [word for engine in engines for word in ("--upstream", engine.url)]
        gateway = stack.enter_context(tokenwire(*upstreams, *arguments, **options)).ready()
        eventually(lambda: gateway.metric("tokenwire_engine_up") >= len(engines))
        return gateway

    return start


@pytest.fixture(scope="session")
def local():
    """The real model on the local engine."""
    with tokenwire(MODEL, "--engine", "local", *PATIENT) as server:
        yield server.ready(timeout=900)
