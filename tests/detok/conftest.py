import shutil
from importlib import resources

import pytest


def _folder_with(tmp_path_factory, packaged, name):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(resources.files("mistral_common") / "data" / packaged, folder / name)
    return folder


@pytest.fixture(scope="session")
def mistral_folder(tmp_path_factory):
    """A lone SentencePiece model, with byte fallback."""
    folder = _folder_with(tmp_path_factory, "tokenizer.model.v1", "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


@pytest.fixture(scope="session")
def tekken_folder(tmp_path_factory):
    folder = _folder_with(tmp_path_factory, "tekken_240718.json", "tekken.json")
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return folder
