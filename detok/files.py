"""The files of a model, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "proxies")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "spiece.model"),
    *("sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_VOCABULARY_FILES = _TOKENIZER_FILES[:8]
_WITHOUT_EFFECT = ("name_or_path", "_name_or_path", "model_max_length", "padding_side")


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

    def tokenizer_digest(self) -> str | None:
        """The same for models whose tokenizers and chat templates load from equal files.

        None if no vocabulary is found under a name that is known here.
        """
        paths = {name: path for name in _TOKENIZER_FILES if (path := self.find(name))}
        if paths.keys().isdisjoint(_VOCABULARY_FILES):
            return None
        model, own = self.read_json("config.json"), self.read_json("tokenizer_config.json")
        facts = [model.get("model_type"), model.get("tokenizer_class")]
        facts.append({key: value for key, value in own.items() if key not in _WITHOUT_EFFECT})
        for name, path in paths.items():
            with path.open("rb") as file:
                facts += [name, file_digest(file, "sha256").hexdigest()]
        return sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def vocabulary_bytes(self) -> int:
        """The size of the first file that is found to have the vocabulary."""
        return next((path.stat().st_size for path in map(self.find, _VOCABULARY_FILES) if path), 0)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a JSON object: {error}") from None
