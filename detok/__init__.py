"""Exact, incremental conversion between token ids and text.

>>> tokenizer = Tokenizer.load("openai-community/gpt2")
>>> stream = tokenizer.stream()
>>> [stream.push(token_id) for token_id in tokenizer.encode("철")]
['', '', '철']
"""

from detok.encoders import TextTooLongError
from detok.stream import Stream
from detok.table import UnsupportedTokenizerError
from detok.tokenizer import Tokenizer

__all__ = ["Stream", "TextTooLongError", "Tokenizer", "UnsupportedTokenizerError"]
