"""Rewrites a schema's `pattern`, which may match part of a string, for a grammar, which cannot."""

from __future__ import annotations

import re

from gateway.engines.tags.formats import in_class

_PIECE = re.compile(
    r"\\x\w\w|\\u\w{4}|\\.|\[\^?(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|\{\d{1,9},?\d{0,9}\}|.", re.DOTALL
)
_UNSUPPORTED = re.compile(r"\(\?|\\[bBk1-9]|(?:\[(?:\\[^pP]|[^\\])*)?\\[pP]")
_STARTS, _ENDS = {"^", r"\A"}, {"$", r"\Z", r"\z"}
_COUNTS = {"?": "{0,1}", "*": "{0,}", "+": "{1,}"}
_NEGATED = {".": r"[^\n]", r"\S": r"[^\s]", r"\W": r"[^\w]", r"\D": r"[^\d]"}
_ENDLESS = 1 << 40

_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_WITHOUT_LOOKAHEAD = {
    # pydantic's Decimal.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$",
    # zod's email address.
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN: (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+\-]" + _DOMAIN
    ),
}


def anchored(pattern: str) -> str | None:
    """The same, with `^` and `$` at its ends and nowhere else. None if xgrammar lacks a part."""
    pieces = _PIECE.findall(_WITHOUT_LOOKAHEAD.get(pattern, pattern))
    if any(map(_UNSUPPORTED.match, pieces)):
        return None
    options: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    whole = "|".join(map(_whole, options))
    return f"^({whole})$" if len(options) > 1 else f"^{whole}$"


def _whole(pieces: list[str]) -> str:
    before, after = (".*" * anchors.isdisjoint(pieces) for anchors in (_STARTS, _ENDS))
    return before + "".join(x for x in pieces if x not in _STARTS and x not in _ENDS) + after


def with_length(pattern: str, least: int, most: int | None) -> str | None:
    """An anchored pattern, held to a length. None unless it is a row of counted letters."""
    row: list[tuple[str, int, int]] = []
    for piece in _PIECE.findall(pattern[1:-1]):
        count = _COUNTS.get(piece, piece)
        if piece in "(|){" or (count[0] == "{" and (not row or row[-1][1:] != (1, 1))):
            return None
        if count[0] == "{":
            low, comma, high = count[1:-1].partition(",")
            row[-1] = row[-1][0], int(low), int(high or _ENDLESS) if comma else int(low)
        else:
            row.append((piece, 1, 1))
    shortest, longest = sum(low for _, low, _ in row), sum(high for _, _, high in row)
    if least <= shortest and (most is None or longest <= most):
        return pattern
    varying = [at for at, (_, low, high) in enumerate(row) if low != high]
    if len(varying) != 1:
        return None
    letter, fewest, many = row[varying[0]]
    fixed = shortest - fewest
    fewest, many = max(fewest, least - fixed), many if most is None else min(many, most - fixed)
    row[varying[0]] = letter, fewest, many
    return f"^{''.join(_counted(*counted) for counted in row)}$" if fewest <= many else None


def _counted(letter: str, low: int, high: int) -> str:
    return f"{letter}{{{low},{'' if high == _ENDLESS else high}}}"


def stopping_at(pattern: str, letter: str) -> str:
    """With no wildcard or negated class that takes `letter`, which starts a delimiter."""
    pieces = [_NEGATED.get(piece, piece) for piece in _PIECE.findall(pattern)]
    return "".join(_also_without(x, letter) if x.startswith("[^") else x for x in pieces)


def _also_without(negated_class: str, letter: str) -> str:
    escape = "\\" if negated_class.startswith("[^-") else ""  # Or the dash would make a range.
    return f"[^{in_class(letter)}{escape}{negated_class[2:]}"
