"""The experts to which a mixture-of-experts model routed each id, and their `.npy` form."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

NPY_HEADER_BYTES = 128
"""What numpy itself writes for an array of three dimensions."""

_PIECE_BYTES = 256 << 10
_NPY_MAGIC = b"\x93NUMPY\x01\x00"
_NPY_HEADER = re.compile(
    rb"\{'descr': '(...)', 'fortran_order': False, 'shape': \(\d+, (\d+), (\d+)\), \} *\n"
)

_Size = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class ExpertRows(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A row for each of some consecutive ids. A row names `per_layer` experts in each layer."""

    dtype: Literal["|u1", "<u2", "<i2", "<i4", "<i8"]
    """As numpy names it."""
    layers: _Size
    per_layer: _Size
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) % self.row_bytes:
            raise ValueError("The experts do not make whole rows.")

    @classmethod
    def of(cls, array: Any) -> ExpertRows:
        """From a numpy array of ids by layers by experts."""
        return cls(array.dtype.str, array.shape[1], array.shape[2], array.tobytes())

    @property
    def row_bytes(self) -> int:
        return self.layers * self.per_layer * int(self.dtype[2])

    def __len__(self) -> int:
        return len(self.data) // self.row_bytes

    def with_data(self, data: bytes) -> ExpertRows:
        return ExpertRows(self.dtype, self.layers, self.per_layer, data)

    def pieces(self) -> Iterator[ExpertRows]:
        """The same rows, in parts that each fit a delta on the link."""
        size = max(_PIECE_BYTES // self.row_bytes, 1) * self.row_bytes
        for start in range(0, len(self.data), size):
            yield self.with_data(self.data[start : start + size])

    def npy_header(self, rows: int) -> bytes:
        """The start of a `.npy` file that has so many rows like these."""
        shape = (rows, self.layers, self.per_layer)
        text = f"{{'descr': '{self.dtype}', 'fortran_order': False, 'shape': {shape}, }}"
        length = NPY_HEADER_BYTES - len(_NPY_MAGIC) - 2
        return _NPY_MAGIC + length.to_bytes(2, "little") + f"{text:<{length - 1}}\n".encode()


def read_npy_header(start: bytes) -> tuple[ExpertRows, int] | None:
    """The kind of a `.npy` file's rows, as no rows, and their offset. None if `start` is too short.

    It raises a `ValueError` unless the file is one of experts.
    """
    text_start = len(_NPY_MAGIC) + 2
    end = text_start + int.from_bytes(start[len(_NPY_MAGIC) : text_start], "little")
    if not _NPY_MAGIC.startswith(start[: len(_NPY_MAGIC)]):
        raise ValueError("They are not a .npy file.")
    if len(start) < end:
        return None
    if not (found := _NPY_HEADER.fullmatch(start, text_start, end)):
        raise ValueError("They are not an array of ids by layers by experts.")
    fields = [found[1].decode(), int(found[2]), int(found[3]), b""]
    return msgspec.convert(fields, ExpertRows), end
