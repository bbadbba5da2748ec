"""What both the parsers and the grammars must know to read a tool's JSON schema."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_TYPE_NAMED = {name: name for name in _TYPE_OF.values()} | {
    python_type.__name__: name for python_type, name in _TYPE_OF.items()
}


def type_of(value: Any) -> str:
    """The name of a JSON value's type."""
    return _TYPE_OF[type(value)]


def type_named(name: Any) -> str | None:
    """The usual name of a type, which some clients write in capitals or as Python does."""
    return _TYPE_NAMED.get(name.lower()) if isinstance(name, str) else None


def look_up(root: Any, reference: str) -> Any:
    """The part of `root` that a `$ref` points at, or None if there is none."""
    start, *path = unquote(reference).split("/")
    found = root if start == "#" else None
    try:
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]  # type: ignore[index]
    except (LookupError, TypeError, ValueError):
        return None
    return found
