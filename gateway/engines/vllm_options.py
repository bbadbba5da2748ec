"""Those of a stock vLLM's options that decide what its outputs hold."""

from __future__ import annotations

from contextlib import suppress

import aiohttp

from gateway.engines.base import Engine, known_mode
from gateway.engines.remote import Server, UnfitError


async def read_options(engine: Engine, server: Server) -> None:
    """Only a server in development mode tells them. It may take seconds to describe its machine."""
    with suppress(aiohttp.ClientError, OSError, UnfitError, KeyError, TypeError):
        config = (await server.get("/server_info?config_format=json"))["vllm_config"]
        engine.logprobs_mode = known_mode(config["model_config"]["logprobs_mode"])
        engine.gives_experts |= config["aux_output_config"]["enable_return_routed_experts"] is True
