"""Loads a model's tokenizer as transformers would, but always backed by the tokenizers library."""

from __future__ import annotations

from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from detok import tiktoken_models
from detok.files import ModelFiles


def load_source(name_or_folder: str, **options: Any) -> Any:
    """`options` are those of `AutoTokenizer`. A model's own code runs only if they trust it."""
    # transformers prefers mistral-common when it is installed, which has no decoder to read.
    options = {"mistral_format": False, "trust_remote_code": False} | options
    files = ModelFiles.of(name_or_folder, options)
    config = files.read_json("tokenizer_config.json")
    runs_code = "auto_map" in config and options["trust_remote_code"]
    ranks_file = files.find(tiktoken_models.FILE_NAME)
    if ranks_file and not runs_code and not files.find("tokenizer.json"):
        source = tiktoken_models.from_file(ranks_file, files)
    elif not (config or files.find("config.json")) and files.find("tekken.json"):
        # Mistral's own layout has no config from which transformers could pick a class.
        source = TokenizersBackend.from_pretrained(name_or_folder, **files.hub_options)
    else:
        source = AutoTokenizer.from_pretrained(name_or_folder, **options)
    if not hasattr(source, "backend_tokenizer"):
        source = tiktoken_models.from_python_tokenizer(source)
    if not source.chat_template:  # transformers reads this file only for a model's processor.
        source.chat_template = files.read_json("chat_template.json").get("chat_template")
    return source
