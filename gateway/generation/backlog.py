"""Keeps the updates that a client cannot be sent yet, in little memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

import msgspec

from gateway.engines.base import TokenInfo
from gateway.generation.job import TokenInfos, Update

_BLOCK_INFOS = 64
_SLICE_IDS = 1024
_encode_infos = msgspec.msgpack.Encoder().encode
_decode_infos = msgspec.msgpack.Decoder(list[TokenInfo]).decode


class _InfoBlocks:
    """Infos as bytes. As objects they take ten times the memory, and long to free."""

    __slots__ = ("_blocks", "_length", "_newest")

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._newest: list[TokenInfo] = []
        self._length = 0

    def extend(self, infos: TokenInfos) -> None:
        self._length += len(infos)
        self._newest += infos
        if len(self._newest) >= _BLOCK_INFOS:
            self._blocks.append(_encode_infos(self._newest))
            self._newest = []

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[TokenInfo]:
        for block in self._blocks:
            yield from _decode_infos(block)
        yield from self._newest


class _Merged:
    """One choice's updates, joined."""

    __slots__ = ("cuts", "first", "ids", "infos", "last", "texts")

    def __init__(self, first: Update) -> None:
        self.first = self.last = first
        self.ids = array("I")
        self.texts: list[str] = []
        self.cuts = [(0, 0)]
        """Where slices start, in `ids` and in `texts`. Each is at the start of a step."""
        self.infos = None if first.infos is None else _InfoBlocks()

    def as_update(self) -> Update:
        return msgspec.structs.replace(
            self.last,
            token_ids=self.ids.tolist(),
            text="".join(self.texts),
            infos=self.infos,
            prompt_scores=self.first.prompt_scores,
        )

    def slices(self) -> Iterator[Update]:
        """The same as a few updates, each of which is little work to parse."""
        if len(self.cuts) <= 2:
            yield self.as_update()
            return
        infos = None if self.infos is None else iter(self.infos)
        cuts = [*self.cuts[:-1], (len(self.ids), len(self.texts))]  # No short slice at the end.
        for (start, first_text), (end, end_text) in pairwise(cuts):
            is_last = end_text == len(self.texts)
            yield Update(
                self.first.index,
                self.ids[start:end].tolist(),
                "".join(self.texts[first_text:end_text]),
                None if infos is None else list(islice(infos, end - start)),
                self.last.finish_reason if is_last else None,
                self.last.stop_reason if is_last else None,
                None if first_text else self.first.prompt_scores,
                self.last.provenance if is_last else None,
            )


class Backlog:
    """Updates that cannot be sent yet, merged into one for each choice."""

    __slots__ = ("_choices",)

    def __init__(self) -> None:
        self._choices: dict[int, _Merged] = {}

    def __len__(self) -> int:
        """How many choices have something waiting."""
        return len(self._choices)

    def count_ids(self) -> int:
        return sum(len(merged.ids) for merged in self._choices.values())

    def add(self, update: Update) -> None:
        if (merged := self._choices.get(update.index)) is None:
            merged = self._choices[update.index] = _Merged(update)
        elif len(merged.ids) - merged.cuts[-1][0] >= _SLICE_IDS:
            merged.cuts.append((len(merged.ids), len(merged.texts)))
        merged.last = update
        merged.ids.fromlist(update.token_ids)
        merged.texts.append(update.text)
        if update.infos and merged.infos is not None:
            merged.infos.extend(update.infos)

    def slices(self) -> Iterator[Update]:
        """Each choice's updates, merged into slices of about a thousand ids. They stay here."""
        return (part for _, merged in sorted(self._choices.items()) for part in merged.slices())

    def take_slices(self) -> Iterator[Update]:
        """As `slices`, but the backlog is empty at once."""
        slices, self._choices = self.slices(), {}
        return slices

    def take(self) -> Iterable[Update]:
        """Empty the backlog. Each choice's update is made only as it is asked for."""
        choices, self._choices = self._choices, {}
        return (choices.pop(index).as_update() for index in sorted(choices))
