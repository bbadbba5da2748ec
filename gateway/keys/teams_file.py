"""The file of `--teams`: TOML, with one table for each team."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from gateway.keys.entries import BadFileError, digest_of
from gateway.keys.toml_lines import line_of
from gateway.team import Team, owner_of_team

_MAX_NAME = 64
_MAX_COUNT = 10**15
_MAX_WEIGHT = 1000
_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_QUOTED = re.compile(r""" \(?['"].*['"],?\)?""")
_SHAPE = 'a team is a table: a line [NAME], and below it keys = ["KEY"]'


class _BadValueError(Exception):
    def __init__(self, reason: str, *path: str | int) -> None:
        super().__init__(reason)
        self.path = path


def parse_teams(text: str) -> list[Team]:
    """Raises `BadFileError` for the first fault."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = _PLACE.search(str(error))
        line = int(place[1]) if place and place[1] else text.rstrip().count("\n") + 1
        reason = _QUOTED.sub("", _PLACE.sub("", str(error)))
        raise BadFileError(f"this is not valid TOML ({reason})", line) from None
    except (RecursionError, ValueError):
        raise BadFileError("it has a value that is too deep or too long to read") from None
    places: dict[str, tuple[str, str, int]] = {}
    teams = []
    try:
        for name, table in tables.items():
            team, digests = _team(name, table)
            teams.append(team)
            for index, digest in enumerate(digests):
                first = places.setdefault(digest, (name, "keys", index))
                if first[0] != name:
                    reason = f"this key is in another team too, on line {line_of(text, first)}"
                    raise _BadValueError(reason, name, "keys", index)
    except _BadValueError as error:
        raise BadFileError(str(error), line_of(text, error.path)) from None
    return teams


def _team(name: str, table: object) -> tuple[Team, list[str]]:
    """The team, and the digests of its keys in the file's order."""
    if not isinstance(table, dict):
        raise _BadValueError(_SHAPE, name)
    if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
        reason = f"a team's name has 1 to {_MAX_NAME} printable characters, and no space at an end"
        raise _BadValueError(reason, name)
    if re.fullmatch(r"key-[0-9a-f]{8}", name):
        raise _BadValueError("names of this form are kept for keys that are in no team", name)
    values = {field: _value(name, field, value) for field, value in table.items()}
    if "keys" not in values:
        raise _BadValueError("this team has no keys; write keys = [] if it should have none", name)
    digests = []
    for index, entry in enumerate(values.pop("keys")):
        try:
            digests.append(digest_of(entry))
        except ValueError as error:
            raise _BadValueError(str(error), name, "keys", index) from None
    return Team(name=name, owner=owner_of_team(name), keys=frozenset(digests), **values), digests


def _value(name: str, field: str, value: object) -> Any:
    if field in _FIELDS:
        try:
            return _FIELDS[field](value)
        except _BadValueError as error:
            raise _BadValueError(f"{field} must be {error}", name, field, *error.path) from None
    if isinstance(value, dict):
        reason = f"tables do not nest, and a name with a dot needs quotes; {_SHAPE}"
    elif close := get_close_matches(field.lower()[:_MAX_NAME], _FIELDS, 1):
        reason = f"unknown field; the nearest is {close[0]}"
    else:
        reason = f"unknown field; a team has {', '.join(_FIELDS)}"
    raise _BadValueError(reason, name, field)


def _strings(value: object) -> list[str]:
    wanted = 'a list of strings, such as ["a", "b"]'
    if not isinstance(value, list):
        raise _BadValueError(wanted)
    for index, item in enumerate(value):
        if not isinstance(item, str):
            raise _BadValueError(wanted, index)
    return value


def _names(value: object) -> frozenset[str]:
    return frozenset(name.strip() for name in _strings(value))


def _count(value: Any) -> int:
    """`1e6` counts too, and Helm writes every number as a float."""
    if type(value) not in (int, float) or not 1 <= value <= _MAX_COUNT or value % 1:
        raise _BadValueError("a whole number from 1 to 1e15, with no quotes, or be left out")
    return int(value)


def _weight(value: Any) -> float:
    if type(value) not in (int, float) or not 1 / _MAX_WEIGHT <= value <= _MAX_WEIGHT:
        raise _BadValueError(f"a number from {1 / _MAX_WEIGHT} to {_MAX_WEIGHT}, with no quotes")
    return float(value)


_FIELDS: dict[str, Callable[[Any], object]] = {
    "keys": _strings,
    "models": _names,
    "tokens_per_minute": _count,
    "requests_per_minute": _count,
    "max_streams": _count,
    "weight": _weight,
}
