import pickle
from unittest import mock

import pytest

from detok import Tokenizer
from detok.apart import load_apart
from detok.encoders import PROBES
from detok.table import build_table


def test_a_tokenizer_that_a_child_has_loaded_is_the_same(toy_folder, toy):
    with mock.patch.object(Tokenizer, "load", side_effect=AssertionError("It was loaded here")):
        other = load_apart(str(toy_folder))
    for text in (*PROBES, "<|im_start|>Hello <think>"):
        assert other.encode(text) == toy.encode(text)
        assert other.encode_plain(text) == toy.encode_plain(text)
        assert other.decode(toy.encode(text)) == toy.decode(toy.encode(text))
    assert (other.chat_template, other.named_tokens) == (toy.chat_template, toy.named_tokens)


def test_what_kills_the_child_is_not_tried_here(toy_folder):
    with (
        mock.patch("detok.apart._CHILD", "import os; os.read(0, 9999); os.kill(os.getpid(), 9)"),
        pytest.raises(ChildProcessError, match="status -9"),
    ):
        load_apart(str(toy_folder))


def test_the_fast_encoder_is_tried_once(toy_folder):
    tokenizer = Tokenizer.load(toy_folder, speed_up=False)
    with mock.patch("detok.encoders.FastEncoder", side_effect=ValueError) as fast:
        assert not tokenizer.speed_up() and not tokenizer.speed_up()
    assert fast.call_count == 1


@pytest.mark.parametrize(
    ("decoder", "piece"),
    [
        ({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}, "▁a"),
        ({"type": "WordPiece", "prefix": "##", "cleanup": True}, "a"),
    ],
)
def test_every_kind_of_table_can_be_sent(decoder, piece):
    table = pickle.loads(pickle.dumps(build_table(decoder, {piece: 0}, {}, ())))
    assert (table.opening(0), table.data) == (b"a", [b" a"])
