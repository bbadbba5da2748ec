"""Chat requests that have the token counts of a run, divided by `SHRINK`.

Every word is one token, and the template adds none: the model's own adds eleven to a turn, which
would stand for 176. The stand-in replies with the start of the prompt, so the client can send back
the very reply that is in the cache, without the cost of reading it.
"""

import json
import re
from functools import cache
from itertools import cycle, islice, pairwise
from pathlib import Path

from huggingface_hub import hf_hub_download

from harness.servers import MODEL

SHRINK = 16
TEMPLATE = "{% for message in messages %} {{ message['content'] }}{% endfor %}"
_RECORDED_BLOCK = 64
"""The recordings round `repeated` down to blocks of this size, so a loss within one is no loss."""


def shrunk(tokens):
    return max(1, round(tokens / SHRINK))


@cache
def _vocabulary():
    """Words that are one token with a space before them, which the file writes as Ġ."""
    tokens = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())["model"]
    return [token[1:] for token in tokens["vocab"] if re.fullmatch("Ġ[a-z]{2,7}", token)]


def random_words(chance, count):
    return chance.choices(_vocabulary(), k=count)


class History:
    """One run's messages, which start with the words that its crowd shares."""

    def __init__(self, shared, chance):
        self._words = list(shared)
        self._shared = len(shared)
        self._messages = [("system", 0)]  # Each one's role, and where it starts.
        self._chance = chance
        self._last = None

    def request(self, turn):
        """The body for the run's next turn."""
        last, self._last = self._last, turn
        length = shrunk(turn.prompt)
        if last and last.prompt - turn.repeated <= _RECORDED_BLOCK:
            reply = list(islice(cycle(self._words), shrunk(last.output)))
            if len(self._words) + len(reply) < length:
                self._add("assistant", reply)
        else:
            self._cut(max(self._shared, shrunk(turn.repeated)))
        self._cut(length - 1)
        self._add("user", random_words(self._chance, length - len(self._words)))
        messages = [
            {"role": role, "content": " ".join(self._words[start:end])}
            for (role, start), (_, end) in pairwise([*self._messages, (None, length)])
        ]
        output = shrunk(turn.output)
        return {"model": MODEL, "messages": messages, "max_tokens": output, "stream": True}

    def _add(self, role, words):
        self._messages.append((role, len(self._words)))
        self._words += words

    def _cut(self, length):
        del self._words[length:]
        self._messages = [(role, start) for role, start in self._messages if start < length]
