"""The two arms of a case: vLLM on the stand-in's cost model, with tokenwire and without."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.agent_runs import CACHE_TOKENS
from benchmarks.agents_clients import KEYS
from benchmarks.agents_prompts import SHRINK, TEMPLATE
from benchmarks.stacks import engine_env, smg_cache_aware
from gateway.settings import Settings
from harness.servers import MODEL, eventually, tokenwire, vllm_serve

STEP_MS, PREFILL_US, POSITION_US, READ_US = 12, 53, 0.00175, 0.027
"""An estimate for a dense model of 32B parameters in FP8 on two H100s. No GPU was measured."""
_SCALED = ("--block-size", 16, "--max-num-batched-tokens", 8192 // SHRINK, "--max-model-len", 16384)
_VLLM_COUNTERS = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
_OUR_COUNTERS = ("tokenwire_engine_prompt_tokens_total", "tokenwire_engine_cached_tokens_total")


def scaled_env(speed):
    """One token stands for `SHRINK`, so a pair of them stands for its square."""
    each, pair = SHRINK / speed, SHRINK**2 / speed
    return engine_env(step_ms=STEP_MS * each) | {
        "STANDIN_TOKEN_US": f"{PREFILL_US * each},{POSITION_US * pair},{READ_US * pair}",
        "STANDIN_KV_TOKENS": str(CACHE_TOKENS // SHRINK),
    }


class Arm(NamedTuple):
    fronts: list
    """The servers that the clients call."""
    engines: list
    counters: tuple = _VLLM_COUNTERS

    def tokens(self):
        """The prompt tokens so far, and how many of them were cached, scaled back."""
        return [SHRINK * sum(e.metric(name) for e in self.engines) for name in self.counters]


class Servers(contextlib.ExitStack):
    """Keeps each `vllm serve` for later cases. Whatever learns from traffic starts afresh."""

    def __init__(self, speed, way="upstream", details=False):
        super().__init__()
        self.speed, self._way, self._details = speed, way, details
        self._env = scaled_env(speed)
        self._engines = []
        template = Path(self.enter_context(tempfile.TemporaryDirectory()), "chat.jinja")
        template.write_text(TEMPLATE)
        self._template = ("--chat-template", template)

    def engines(self, count):
        while len(self._engines) < count:
            options = {"rust": True, "env": self._env, "details": self._details}
            engine = vllm_serve(*_SCALED, *self._template, **options)
            self._engines.append(self.enter_context(engine))
        return [engine.ready() for engine in self._engines[:count]]

    def direct(self, case, running):
        """`running` is the stack that stops what only this arm uses."""
        engines = self.engines(case.engines)
        if case.engines == 1:
            return Arm(engines, engines)
        urls = [engine.url for engine in engines]
        routers = [running.enter_context(smg_cache_aware(urls)) for _ in range(case.replicas)]
        return Arm(routers, engines)

    def through_tokenwire(self, case, running):
        """With one engine it is not the direct arm's, so that both can run at once."""
        max_hold = Settings.model_fields["max_hold"].default / self.speed
        options = ["--max-hold", max_hold, *self._template]
        if len(case.crowds) > 1:
            options += [word for key in KEYS for word in ("--api-key", key)]

        def start(count, *arguments, env=None):
            servers = [running.enter_context(tokenwire(*arguments, env=env)) for _ in range(count)]
            return [server.ready() for server in servers]

        def own_engines(*ours):
            arguments = (MODEL, "--engine", "vllm", *ours, "--", *_SCALED)
            return start(case.engines, *arguments, env=self._env)

        if self._way == "in-process" and case.engines == 1:
            engines = own_engines(*options)
            return Arm(engines, engines, _OUR_COUNTERS)
        if self._way == "upstream":
            engines, counters = self.engines(max(2, case.engines))[-case.engines :], _VLLM_COUNTERS
        else:
            engines, counters = own_engines("--max-hold", max_hold), _OUR_COUNTERS
        gateways = start(case.replicas, "--upstream", ",".join(e.url for e in engines), *options)
        eventually(lambda: all(g.metric("tokenwire_engine_up") == case.engines for g in gateways))
        return Arm(gateways, engines, counters)
