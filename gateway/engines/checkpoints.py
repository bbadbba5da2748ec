"""Finds a checkpoint's folder, and tells before any weight is touched whether it can fit."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors

from gateway.engines.controls import ControlRefusedError

_ARCHITECTURE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "num_local_experts",
    "tie_word_embeddings",
)
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt")


class Checkpoints:
    """For an engine that has just loaded `model`."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._revisions = {model: revision}
        self._architecture: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):  # vLLM also loads from object stores.
            self._architecture = _architecture_in(self._folder_of(model))

    def find(self, path: str) -> str:
        """The folder of `path`, which may be a Hub name that is in the cache. It reads files."""
        try:
            folder = self._folder_of(path)
            self._check_config(folder)
            _check_files(folder)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise ControlRefusedError(f"Cannot load {path}: {error}") from None
        return str(folder)

    def _folder_of(self, path: str) -> Path:
        if path and Path(path).is_dir():
            return Path(path).absolute()
        try:
            revision = self._revisions.get(path)
            cached = huggingface_hub.try_to_load_from_cache(path, "config.json", revision=revision)
        except ValueError:  # It is no Hub name.
            cached = None
        if not isinstance(cached, str):
            raise ValueError("the engine has no such folder.")
        return Path(cached).parent

    def _check_config(self, folder: Path) -> None:
        for name, value in _architecture_in(folder).items():
            if (ours := self._architecture.get(name, value)) != value:
                raise ValueError(f"its {name} is {value!r}, and the served model's is {ours!r}.")


def _architecture_in(folder: Path) -> dict[str, Any]:
    config = _read_object(folder / "config.json")
    text = config.get("text_config")
    config = config | text if isinstance(text, dict) else config
    return {name: config[name] for name in _ARCHITECTURE if config.get(name) is not None}


def _check_files(folder: Path) -> None:
    """A trainer may still be writing them."""
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise ValueError("it has no weight files.")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ValueError("it is a LoRA adapter. Load it as one, or merge it first.")
    shards = _read_object(folder / "model.safetensors.index.json").get("weight_map")
    listed = {folder / str(name) for name in shards.values()} if isinstance(shards, dict) else None
    for file in listed or folder.glob("*.safetensors"):
        with safetensors.safe_open(file, "numpy"):  # It compares the header with the file's size.
            pass


def _read_object(file: Path) -> dict[str, Any]:
    content = json.loads(file.read_bytes()) if file.exists() else {}
    if not isinstance(content, dict):
        raise ValueError(f"its {file.name} is not a JSON object.")
    return content
