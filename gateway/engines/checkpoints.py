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
_UNREADABLE = (OSError, ValueError, safetensors.SafetensorError)


class Checkpoints:
    """For an engine that has just loaded `model`."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._revisions = {model: revision}
        self._architecture: dict[str, Any] = {}
        self._shapes: dict[str, list[int]] = {}
        with contextlib.suppress(*_UNREADABLE):  # vLLM also loads from object stores.
            folder = self._folder_of(model)
            self._architecture = _architecture_in(folder)
            self._shapes = _shapes_in(folder)

    def find(self, path: str) -> str:
        """The folder of `path`, which may be a Hub name that is in the cache. It reads files."""
        try:
            folder = self._folder_of(path)
            self._check_config(folder)
            self._check_tensors(_shapes_in(folder))
        except _UNREADABLE as error:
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

    def _check_tensors(self, shapes: dict[str, list[int]]) -> None:
        """A model may be saved in several layouts, so only a name's first part must be known."""
        roots = {"model", "lm_head", *(name.partition(".")[0] for name in self._shapes)}
        for name, shape in shapes.items() if self._shapes else ():
            if name.partition(".")[0] not in roots:
                raise ValueError(f"the served model has no tensor like {name}.")
            if (ours := self._shapes.get(name, shape)) != shape:
                raise ValueError(f"its {name} has the shape {shape}, and ours {ours}.")


def _architecture_in(folder: Path) -> dict[str, Any]:
    config = _read_object(folder / "config.json")
    text = config.get("text_config")
    config = config | text if isinstance(text, dict) else config
    return {name: config[name] for name in _ARCHITECTURE if config.get(name) is not None}


def _shapes_in(folder: Path) -> dict[str, list[int]]:
    """Of its tensors, if they are safetensors. It raises if a trainer is still writing them."""
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise ValueError("it has no weight files.")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ValueError("it is a LoRA adapter. Load it as one, or merge it first.")
    shards = _read_object(folder / "model.safetensors.index.json").get("weight_map")
    listed = {folder / str(name) for name in shards.values()} if isinstance(shards, dict) else None
    shapes: dict[str, list[int]] = {}
    for file in listed or folder.glob("model*.safetensors"):
        with safetensors.safe_open(file, "numpy") as tensors:  # It checks the file's size too.
            names = tensors.keys()
            shapes |= {name: tensors.get_slice(name).get_shape() for name in names}
    return shapes


def _read_object(file: Path) -> dict[str, Any]:
    content = json.loads(file.read_bytes()) if file.exists() else {}
    if not isinstance(content, dict):
        raise ValueError(f"its {file.name} is not a JSON object.")
    return content
