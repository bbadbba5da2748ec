import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import AutoTokenizer

import detok
from detok import Tokenizer, UnsupportedTokenizerError
from harness.servers import MODEL

SOURCES = [
    MODEL,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-cased",
    "mistral_folder",
    pytest.param("tekken_folder", marks=pytest.mark.slow),
]
PROSE = "Hello, world! It isn't far to Zürich. 철수라는 你好 🫠\nA second line?"


@pytest.fixture(scope="module", params=SOURCES)
def pair(request, load):
    source = request.param if "/" in request.param else request.getfixturevalue(request.param)
    return load(source), AutoTokenizer.from_pretrained(source, mistral_format=False)


@given(text=st.text(), special=st.booleans())
@example(text=PROSE, special=True)
@example(text="a byte that SmolLM2 lacks: \x04", special=True)
@example(text="  </s><|endoftext|> [SEP]", special=False)
@settings(max_examples=50)
def test_encode_and_count_agree_with_transformers(pair, text, special):
    ours, theirs = pair
    expected = theirs.encode(text, add_special_tokens=special)
    assert ours.encode(text, add_special_tokens=special) == expected
    assert ours.count(text, add_special_tokens=special) == len(expected)


def test_decode_agrees_with_the_tokenizers_library_on_prose(pair):
    ours, theirs = pair
    ids = theirs.encode(PROSE)
    assert ours.decode(ids) == theirs.backend_tokenizer.decode(ids, skip_special_tokens=True)


def test_a_first_space_stays_after_a_prompt(load, mistral_folder):
    tokenizer = load(mistral_folder)
    *prompt, world = tokenizer.encode("Hello world")
    assert tokenizer.stream(prompt).push(world) == " world"
    assert tokenizer.stream([tokenizer.bos_id]).push(world) == "world"


def test_plain_encoding_sees_no_added_token(toy):
    ids = toy.encode_plain("a<|im_end|><think>")
    assert not set(ids) & set(toy.added_tokens.values())
    assert toy.decode(ids) == "a<|im_end|><think>"


@pytest.mark.parametrize(
    ("decoder", "name"),
    [
        (decoders.CTC(), "CTC"),
        (decoders.BPEDecoder(), "BPEDecoder"),
        (decoders.Sequence([decoders.Strip(" ", 1, 0), decoders.Fuse()]), "Strip, Fuse"),
    ],
)
def test_an_unknown_pipeline_is_refused_by_name(toy_folder, decoder, name):
    source = AutoTokenizer.from_pretrained(toy_folder)
    source.backend_tokenizer.decoder = decoder
    with pytest.raises(UnsupportedTokenizerError, match=name):
        Tokenizer(source)


def test_public_names():
    assert detok.__all__ == ["Stream", "TextTooLongError", "Tokenizer", "UnsupportedTokenizerError"]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("|", "up<|im_end|>a"),
        ("p<", "up<|im_end|>a|"),
        ("p<|im_end|>", "u"),
        ("im", "up<|im_end|>a|"),
    ],
)
def test_a_stop_matches_a_kept_token_only_whole(toy, ids, stop, text):
    stream = toy.stream(stop=stop, keep=ids("<|im_end|>"))
    assert "".join(map(stream.push, ids("up<|im_end|>a|"))) + stream.flush() == text


def test_any_text_can_be_encoded_plainly(toy_folder):
    tokenizer, text = Tokenizer.load(toy_folder, speed_up=False), "<|im_end|>\U0010fffe\U0010ffff"
    assert tokenizer.decode(tokenizer.encode_plain(text)) == text


def test_equal_ids_of_a_long_text_share_their_memory():
    tokenizer = Tokenizer.load(MODEL, speed_up=False)
    for ids in (tokenizer.encode(PROSE * 100), tokenizer.encode_plain(PROSE * 100)):
        assert len(set(map(id, ids))) == len(set(ids))
