"""Whether the vLLM on this machine can run in process."""

from __future__ import annotations

from importlib import metadata

from gateway.errors import StartupError

SUPPORTED_VERSION = "0.36"


def check_version() -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise StartupError(
            "--engine vllm needs vLLM: install tokenwire with the `vllm` extra, "
            "or point --upstream at a running `vllm serve --enable-scale-out`."
        ) from None
    if not version.startswith(f"{SUPPORTED_VERSION}."):
        raise StartupError(
            f"--engine vllm works with vLLM {SUPPORTED_VERSION} only, and {version} is installed. "
            "Run `vllm serve --enable-scale-out` and point --upstream at it."
        )


def has_gpu() -> bool:
    if not any(metadata.distributions(name="vllm")):
        return False
    import torch

    return bool(torch.cuda.is_available())
