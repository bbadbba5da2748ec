"""Model folders in the layout of Kimi's: ranks, added tokens by id, and perhaps Python code."""

import base64
import json

from transformers.convert_slow_tokenizer import bytes_to_unicode

CODE = """
import base64, pathlib, unicodedata
import tiktoken
from transformers import PreTrainedTokenizer

pathlib.Path({has_run!r}).touch()


class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        lines = pathlib.Path(vocab_file).read_bytes().splitlines()
        ranks = {{base64.b64decode(line.split()[0]): int(line.split()[1]) for line in lines}}
        self.specials = {{
            str(added_tokens_decoder.get(i, f"<|spare_{{i}}|>")): i
            for i in range(len(ranks), max(added_tokens_decoder) + 3)
        }}
        self.model = tiktoken.Encoding(
            "own", pat_str={pattern!r}, mergeable_ranks=ranks, special_tokens=self.specials
        )
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return {{str(i): i for i in range(self.vocab_size - len(self.specials))}} | self.specials

    def _tokenize(self, text):
        return list(map(str, self.model.encode({prepared}, allowed_special="all")))

    def _convert_token_to_id(self, token):
        return self.specials[token] if token in self.specials else int(token)
"""


def write_folder(folder, ranks, added, *, pattern=None, prepared="text", **config):
    """`added` are as in `tokens.json`. With a `pattern` it has code, which writes the file `ran`."""
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config["added_tokens_decoder"] = {
        token["id"]: {"content": token["content"], "special": token["special"], "normalized": False}
        for token in added
    }
    if pattern:
        code = CODE.format(has_run=str(folder / "ran"), pattern=pattern, prepared=prepared)
        (folder / "tokenization_own.py").write_text(code)
        config["tokenizer_class"] = "OwnTokenizer"
        config["auto_map"] = {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def small_folder(folder, **options):
    """Its ids for "12" show how it splits digits, and its added tokens have a gap between them."""
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"12": 256, b"ab": 257}
    added = [
        {"id": 258, "content": "[EOS]", "special": True},
        {"id": 261, "content": "<think>", "special": False},
    ]
    return write_folder(folder, ranks, added, **{"eos_token": "[EOS]"} | options)


def ranks_of(definition):
    """The ranks from which a byte-level `tokenizer.json` was converted."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = sorted(definition["model"]["vocab"].items(), key=lambda item: item[1])
    return {bytes(map(byte_of.get, piece)): rank for piece, rank in vocabulary}
