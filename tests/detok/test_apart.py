from unittest import mock

from detok import Tokenizer
from detok.apart import load_apart
from detok.encoders import PROBES


def test_a_tokenizer_that_a_child_has_loaded_is_the_same(toy_folder, toy):
    with mock.patch.object(Tokenizer, "load", side_effect=AssertionError("It was loaded here")):
        other = load_apart(str(toy_folder))
    for text in (*PROBES, "<|im_start|>Hello <think>"):
        assert other.encode(text) == toy.encode(text)
        assert other.encode_plain(text) == toy.encode_plain(text)
        assert other.decode(toy.encode(text)) == toy.decode(toy.encode(text))
    assert (other.chat_template, other.named_tokens) == (toy.chat_template, toy.named_tokens)
