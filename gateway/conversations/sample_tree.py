"""A whole conversation as a trainer sees it: its turns, their samples and their metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from numpy.typing import NDArray

from gateway.conversations.samples import (
    NEUTRAL_SAMPLING,
    Metadata,
    Note,
    Sample,
    decode_note,
    decode_object,
    decode_sample,
    merge,
)
from gateway.conversations.turns import Tree, Turn, unreadable
from gateway.errors import ApiError, BadRequestError, quoted

MAX_METADATA_BYTES = 256 << 10
"""As JSON, for one conversation or one turn."""


class SampleTree:
    """It decodes and checks everything as it is made, so that no export breaks off halfway."""

    def __init__(
        self, tree: Tree, samples: Mapping[str, bytes] = {}, notes: Iterable[bytes] = ()
    ) -> None:
        """Stored replies keep `samples`, by turn id, and `notes` apart from their records."""
        self.tree = tree
        self.samples: dict[str, Sample] = {}
        self.lengths: dict[str, int] = {}
        """How many ids each turn adds to its branch."""
        self._shared: dict[str, Sample] = {}
        self._attached: dict[str | None, Metadata] = {}
        """By turn id, or under None for the conversation. Nulls stay, as they remove keys."""
        try:
            for turn in tree.turns.values():
                self.samples[turn.id] = self._checked(turn, samples.get(turn.id))
                if turn.request not in self.samples:  # It was withdrawn, and this choice was not.
                    self._shared[turn.request] = _sample_in(tree.ids_in(turn.request).sample)
            for note in map(decode_note, [*map(bytes, tree.notes()), *notes]):
                for target in _targets(note):
                    self._attached.setdefault(target, {}).update(note.metadata)
        except (ValueError, TypeError) as error:  # The decoders' errors are of the first kind.
            raise unreadable() from error

    def metadata(self, turn_id: str | None = None) -> Metadata:
        """The conversation's. Or a turn's: that of its request, and then what was attached."""
        metadata: Metadata = {}
        if turn_id and (own := self._first(self.tree.turns[turn_id]).metadata):
            metadata = decode_object(own)
        merge(metadata, self._attached.get(turn_id, {}))
        return metadata

    def sampling(self, turn: Turn) -> dict[str, Any] | None:
        if not (settings := self._first(turn).sampling):
            return None
        return {**NEUTRAL_SAMPLING, **decode_object(settings), "seed": self.samples[turn.id].seed}

    def experts(self, path: list[Turn], count: int) -> list[NDArray[Any]] | None:
        """Arrays that join to the first `count` rows of a branch, or None if any is missing."""
        arrays: list[NDArray[Any]] = []
        for turn in reversed(path):
            for experts in (self.samples[turn.id].experts, self._first(turn).experts):
                if experts and experts.start < count <= experts.start + experts.shape[0]:
                    arrays.append(experts.rows()[: count - experts.start])
                    count = experts.start
        kinds = {(rows.dtype, rows.shape[1:]) for rows in arrays}
        return arrays[::-1] if not count and len(kinds) == 1 else None

    def new_note(self, turn: str | None, metadata: dict[str, Any]) -> tuple[Note, Metadata]:
        """A note for the conversation, a turn's id or a response's. Also what it merges to."""
        turns = [id_ for id_, sample in self.samples.items() if turn in (id_, sample.response_id)]
        if turn is not None and not turns:
            message = f"No turn or response of this conversation has the id {quoted(turn)}."
            raise ApiError(404, "turn_not_found", message, "turn")
        note = Note([] if turn is None else turns, decode_object(encode_metadata(metadata)))
        results = [*map(self.metadata, _targets(note))]
        for merged in results:
            merge(merged, note.metadata)
            encode_metadata(merged)
        return note, results[0]

    def _first(self, turn: Turn) -> Sample:
        """That of its request's first choice."""
        return self.samples.get(turn.request) or self._shared[turn.request]

    def _checked(self, turn: Turn, apart: bytes | None) -> Sample:
        ids = self.tree.ids_of(turn)
        if len(ids.prompt) % 4 or len(ids.sampled) % 4 or len(ids.logprobs) != 2 * len(ids.sampled):
            raise ValueError("The ids and logprobs do not fit together.")
        self.lengths[turn.id] = (len(ids.prompt) + len(ids.sampled)) // 4
        sample = _sample_in(apart or ids.sample)
        for text in filter(None, (sample.sampling, sample.metadata)):
            decode_object(text)
        if len(sample.mask_sizes) not in (0, len(ids.sampled)) or len(sample.mask_ids) % 4:
            raise ValueError("The ids and their sampling masks do not fit together.")
        if sample.experts and sample.experts.rows().ndim != 3:
            raise ValueError("The experts are not ids by layers by experts.")
        return sample


def encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    data = msgspec.json.encode(metadata)
    if len(data) > MAX_METADATA_BYTES:
        message = f"metadata may have at most {MAX_METADATA_BYTES} bytes, with any that it joins."
        raise BadRequestError(message, "metadata")
    return data


def _sample_in(data: bytes | memoryview) -> Sample:
    return decode_sample(data) if data else Sample()


def _targets(note: Note) -> list[str | None]:
    return [*note.turns] or [None]
