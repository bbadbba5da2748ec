"""The files of a model, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "proxies")


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """Finds a model's files by name, and downloads those that are not cached."""

    name_or_folder: str
    hub_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """`revision`, `token` and the like, as transformers takes them."""

    @classmethod
    def of(cls, name_or_folder: str, options: Mapping[str, Any]) -> ModelFiles:
        """Keeps those of `from_pretrained`'s options that say where files are."""
        return cls(name_or_folder, {key: options[key] for key in _HUB_OPTIONS if key in options})

    def find(self, name: str) -> Path | None:
        """None if the model has no such file, or cannot be reached."""
        from transformers.utils import cached_file

        try:
            path = cached_file(self.name_or_folder, name, **self.hub_options)
        except OSError:
            return None
        return Path(path) if path else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a JSON object: {error}") from None
