"""`tokenwire tokens`: how a text or a list of ids splits, and when each character is released."""

from __future__ import annotations

import re

from rich.console import Console
from rich.table import Table

from detok import Tokenizer
from gateway.errors import StartupError, quoted


def parse_ids(text: str) -> list[int]:
    """Takes `1,2,3`, `1 2 3` and `[1, 2, 3]`."""
    words = text.strip().strip("[]()").replace(",", " ").split()
    for word in words:
        if not re.fullmatch(r"[0-9]{1,10}", word):
            raise StartupError(
                f"--ids takes whole numbers from 0 up, and {quoted(word)} is not one."
            )
    return list(map(int, words))


def print_tokens(tokenizer: Tokenizer, token_ids: list[int]) -> None:
    table = Table(box=None, pad_edge=False, caption_justify="left")
    table.add_column("id", justify="right")
    table.add_column("bytes", overflow="fold")
    table.add_column("text released", overflow="fold")
    stream = tokenizer.stream()
    for token_id in token_ids:
        data = tokenizer.token_bytes(token_id)
        released = repr(stream.push(token_id))
        if token_id in tokenizer.special_ids:
            released += f"  special: {data.decode(errors='replace')!r}"
        elif token_id >= tokenizer.vocab_size:
            released += "  past the vocabulary"
        table.add_row(str(token_id), data.hex(" "), released)
    if rest := stream.flush():
        table.add_row("end", "", repr(rest))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print(f"{len(token_ids)} ids: {tokenizer.decode(token_ids)!r}", soft_wrap=True)
