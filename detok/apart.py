"""Loads a tokenizer without holding this process's other threads up.

The tokenizers library keeps the GIL while it reads a vocabulary, which takes up to seconds. So a
child process loads it and sends its tables, and only the fast encoder is built here.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from typing import Any

from detok.tokenizer import Tokenizer

_CHILD = "from detok.apart import _send; _send()"


def load_apart(name_or_folder: str, **options: Any) -> Tokenizer:
    """As `Tokenizer.load`. One that fails there, or has no fast encoder, is loaded here."""
    command = [sys.executable, "-P", "-c", _CHILD]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    try:
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=quiet, env=environment
        ) as child:
            assert child.stdin and child.stdout
            with child.stdin:
                pickle.dump((name_or_folder, options), child.stdin)
            tokenizer: Tokenizer = pickle.load(child.stdout)  # Each read lets other threads run.
    except (OSError, EOFError, pickle.UnpicklingError):
        return Tokenizer.load(name_or_folder, **options)
    return tokenizer if tokenizer.speed_up() else Tokenizer.load(name_or_folder, **options)


def _send() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    name_or_folder, options = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # A model's own code may print.
        tokenizer = Tokenizer.load(name_or_folder, speed_up=False, **options)
        tokenizer.drop_reference()
        pickle.dump(tokenizer, output)
    os._exit(0)
