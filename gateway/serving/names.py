"""Which model a name means, and whether a team may use it.

A model has a first name, aliases, and the names of its adapters. If several models have one name,
a first name comes before an alias, and an alias before an adapter. What is still shared then
chooses no model, so that no request depends on the order in which engines were found.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from gateway.caller import Caller


class Named(Protocol):
    """A model, whether or not it is loaded."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def adapters(self) -> Collection[str]: ...


_NamedT = TypeVar("_NamedT", bound=Named)


def allowed_names(caller: Caller) -> frozenset[str] | None:
    """None if it may use all."""
    return None if caller.is_admin else caller.team.models


def holders(name: str, models: Sequence[_NamedT]) -> list[_NamedT]:
    """Those with the best claim to `name`."""
    return (
        [model for model in models if name == model.names[0]]
        or [model for model in models if name in model.names]
        or [model for model in models if name in model.adapters]
    )


def is_granted(model: Named, allowed: Collection[str] | None, models: Sequence[Named]) -> bool:
    """Whether a team with the names `allowed` may use the model itself, under any of its names."""
    return allowed is None or any(
        name in allowed and holders(name, models) == [model] for name in model.names
    )


def usable_holders(
    name: str, allowed: Collection[str] | None, models: Sequence[_NamedT]
) -> list[_NamedT]:
    """As `holders`, for one team. A model grants none of its adapters, nor they the model."""
    return [
        model
        for model in holders(name, models)
        if allowed is None
        or (is_granted(model, allowed, models) if name in model.names else name in allowed)
    ]
