"""The libraries that `harness.forking` loads once for many servers."""

import gc
import importlib
import os
import sys

_MODULES = {
    "gateway": """
        gateway.cli gateway.server.lifecycle transformers.models.auto.tokenization_auto uvloop
    """,
    # Not vLLM itself, which reads its settings and chooses its platform as it is imported.
    "vllm": """
        aiohttp anthropic fastapi mcp mistral_common.tokens.tokenizers.mistral openai.types.chat
        openai.types.responses opentelemetry.sdk.trace redis scipy.signal torch._inductor.compile_fx
        torch.distributed.tensor transformers.generation.utils transformers.modeling_utils
        transformers.models.auto.modeling_auto transformers.models.auto.processing_auto
        transformers.models.auto.tokenization_auto uvicorn uvloop xgrammar zmq.asyncio
    """,
}


def load(libraries):
    """For a process that does nothing else but fork."""
    gc.disable()
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # As `gateway.cli` does.
    if libraries == "gateway":
        sys.modules["torch"] = None  # The same.
    else:
        # It finds the command line from the environment's place in memory, which a child changes.
        importlib.import_module("setproctitle").getproctitle()

    # Each gateway imports our modules anew, from bytecode, as some draw random values at import.
    sys.dont_write_bytecode = False
    for name in _MODULES[libraries].split():
        importlib.import_module(name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "gateway"]:
        del sys.modules[name]

    gc.collect()
    gc.freeze()  # Or each server's first collection would copy every page.
    gc.enable()
