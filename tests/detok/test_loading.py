"""What model folders ship besides a `tokenizer.json`."""

import json
import shutil
import unicodedata

import pytest
import tiktoken

from detok import Tokenizer, UnsupportedTokenizerError
from detok.encoders import PROBES
from harness.servers import ROOT
from tests.support.tiktoken_folders import ranks_of, small_folder, write_folder

EACH_DIGIT = r"\p{N}|\P{N}+"
PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.fixture(autouse=True)
def _own_module_cache(monkeypatch, tmp_path_factory):
    """transformers copies a model's code there before it runs it."""
    folder = str(tmp_path_factory.mktemp("modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)


def test_a_models_code_does_not_run_unless_it_is_trusted(tmp_path):
    with pytest.raises(UnsupportedTokenizerError, match="trust_remote_code"):
        Tokenizer.load(small_folder(tmp_path, pattern=EACH_DIGIT))
    assert not (tmp_path / "ran").exists()


def test_trusted_code_gives_the_pattern_and_the_added_tokens(tmp_path):
    folder = small_folder(tmp_path, pattern=EACH_DIGIT, chat_template="Hi")
    tokenizer = Tokenizer.load(folder, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    assert tokenizer.encode("ab12<think><|spare_263|>[EOS]") == [257, *b"12", 261, 263, 258]
    assert tokenizer.decode([257, 261, 259, 258]) == "ab<think>"
    assert (tokenizer.eos_id, tokenizer.chat_template) == (258, "Hi")


def test_code_that_composes_letters_is_followed(tmp_path):
    prepared = "unicodedata.normalize('NFC', text)"
    folder = small_folder(tmp_path, pattern=EACH_DIGIT, prepared=prepared)
    assert Tokenizer.load(folder, trust_remote_code=True).encode("u\u0308") == [*"ü".encode()]


def test_code_whose_ids_cannot_be_matched_is_refused(tmp_path):
    folder = small_folder(tmp_path, pattern=EACH_DIGIT, prepared="text.lower()")
    with pytest.raises(UnsupportedTokenizerError, match="cannot be matched"):
        Tokenizer.load(folder, trust_remote_code=True)


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "TikTokenTokenizer"}])
def test_a_split_pattern_is_never_guessed(tmp_path, config):
    with pytest.raises(UnsupportedTokenizerError, match="how to split"):
        Tokenizer.load(small_folder(tmp_path, **config))


def test_a_pointer_in_place_of_the_ranks_is_named(tmp_path):
    (small_folder(tmp_path) / "tiktoken.model").write_text("oid sha256:00\nsize 2795286\n")
    with pytest.raises(UnsupportedTokenizerError, match=r"Each line of tiktoken\.model"):
        Tokenizer.load(tmp_path)


def test_ranks_that_name_transformers_own_class_get_its_pattern(tmp_path):
    tokenizer = Tokenizer.load(small_folder(tmp_path, **PLAIN_CLASS))
    assert tokenizer.encode("12<think>[EOS]") == [256, 261, 258]
    assert tokenizer.decode([261, 259, 258]) == "<think>"


def test_a_special_token_with_no_id_is_refused(tmp_path):
    with pytest.raises(UnsupportedTokenizerError, match="gives no id"):
        Tokenizer.load(small_folder(tmp_path, bos_token="[BOS]", **PLAIN_CLASS))


@pytest.mark.shared
@pytest.mark.parametrize(("family", "vocabulary"), [("kimi-k3", "kimi-k2"), ("qwen4", "qwen3.5")])
def test_a_known_vocabulary_gives_its_makers_ids_without_their_code(
    data, tmp_path, family, vocabulary
):
    definition = json.loads((data / "families" / vocabulary / "tokenizer.json").read_text())
    named = json.loads((data / "families" / family / "tokens.json").read_text())
    ranks, added = ranks_of(definition), named.pop("added_tokens")
    pattern = definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    listed = [token for token in added if "reserved" not in token["content"]]
    folder = write_folder(tmp_path, ranks, listed, pattern=pattern, **named)
    specials = {token["content"]: token["id"] for token in listed}
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)

    if family == "qwen4":  # As git checks it out on Windows.
        path = folder / "tiktoken.model"
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    ours = Tokenizer.load(folder, speed_up=False)
    assert not (folder / "ran").exists()
    for text in (
        *PROBES,
        "getHTTPCode汉字abc",
        " ".join(specials),
        (ROOT / "README.md").read_text(),
    ):
        composed = unicodedata.normalize("NFC", text) if definition["normalizer"] else text
        assert ours.encode(text) == theirs.encode(composed, allowed_special="all")
    assert all((token["id"] in ours.special_ids) == token["special"] for token in listed)


@pytest.fixture
def bare_folder(toy_folder, tmp_path):
    shutil.copy(toy_folder / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return tmp_path


def test_a_processors_template_serves_if_the_tokenizer_has_none(bare_folder):
    (bare_folder / "chat_template.json").write_text('{"chat_template": "old"}')
    assert Tokenizer.load(bare_folder, speed_up=False).chat_template == "old"
    (bare_folder / "chat_template.jinja").write_text("new")
    assert Tokenizer.load(bare_folder, speed_up=False).chat_template == "new"


def test_a_broken_file_is_named(bare_folder):
    (bare_folder / "chat_template.json").write_text("{")
    with pytest.raises(ValueError, match=r"chat_template\.json"):
        Tokenizer.load(bare_folder)
