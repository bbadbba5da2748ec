"""Loads a tokenizer without holding this process's other threads up.

The tokenizers library keeps the GIL while it reads a vocabulary, which takes up to seconds. So a
child process loads it and sends its tables, and only the fast encoder is built here.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from detok.tokenizer import Tokenizer

_CHILD = "from detok.apart import _send; _send()"


def load_apart(name_or_folder: str, **options: Any) -> Tokenizer:
    """As `Tokenizer.load`. A failure is a `ChildProcessError`, and costs this process nothing."""
    command = [sys.executable, "-P", "-c", _CHILD]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, env=environment) as child:
        assert child.stdin and child.stdout
        pickle.dump((name_or_folder, options), child.stdin)
        child.stdin.flush()
        try:
            answer: Tokenizer | str = pickle.load(child.stdout)  # Each read lets other threads run.
        except (EOFError, pickle.UnpicklingError):
            child.kill()
            answer = f"The process that was loading it ended with status {child.wait()}."
    if isinstance(answer, str):
        raise ChildProcessError(answer)
    if answer.speed_up():
        return answer
    # Not from its definition, which leaves out settings such as `split_special_tokens`.
    tokenizer = Tokenizer.load(name_or_folder, speed_up=False, **options)
    tokenizer.may_speed_up = False
    return tokenizer


def _send() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    name_or_folder, options = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # A model's own code may print.
        try:
            tokenizer = Tokenizer.load(name_or_folder, speed_up=False, **options)
            tokenizer.drop_reference()
        except Exception as error:
            pickle.dump(str(error), output)
        else:
            pickle.dump(tokenizer, output)
    os._exit(0)


def _end_with_parent() -> None:
    """The parent sends nothing more, so this returns once it has gone."""
    os.read(0, 1)
    os._exit(1)
