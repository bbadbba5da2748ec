"""The models that an upstream server says that it serves."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from gateway.engines.remote import Server, UnfitError, UpstreamCard

NOT_ANSWERING = (aiohttp.ClientError, OSError, TimeoutError)


@dataclass(frozen=True, slots=True)
class Offer:
    """One model of one server. vLLM has one, and a tokenwire may have several."""

    server: Server
    """It asks for this model only."""
    names: list[str]
    root: str
    context_length: int
    is_tokenwire: bool

    def is_same_model(self, names: list[str]) -> bool:
        """An alias may be put before a model's name. One that two models share joins nothing."""
        return self.names[0] in names or names[0] in self.names

    def is_named(self, name: str) -> bool:
        return name in self.names or name == self.root

    def place_of_files(self, named: str | None) -> str | None:
        """Where its tokenizer and config are. None if it is not the `MODEL` that was `named`."""
        model = named or self.root
        if self.is_named(model):
            return place_of_files(self.root, self.names[0] if model == self.root else model)
        return model if Path(model).is_dir() else None


async def read_offers(server: Server) -> list[Offer]:
    """Raises one of `NOT_ANSWERING` unless the server is ready."""
    by_model: dict[str, list[UpstreamCard]] = {}
    for card in await cards_when_ready(server):
        if not card.parent:
            by_model.setdefault(card.served_model or "", []).append(card)
    offers = []
    for model, cards in by_model.items():
        first, names = cards[0], [card.id for card in cards]
        if first.max_model_len is not None:
            root = first.root or first.id
            own, is_tokenwire = server.for_model(model), first.owned_by == "tokenwire"
            offers.append(Offer(own, names, root, first.max_model_len, is_tokenwire))
    if not by_model:
        raise UnfitError("its /v1/models lists no model for our key.")
    if not offers:
        raise UnfitError("its /v1/models gives no max_model_len, so it is not vLLM or tokenwire.")
    return offers


async def cards_when_ready(server: Server) -> list[UpstreamCard]:
    if await server.status("/health") >= 500:
        raise aiohttp.ClientError("The server is not ready.")
    return await server.cards()


def place_of_files(root: str, served_name: str) -> str:
    """A served name need not have files. It may, if the root is a checkpoint on another machine."""
    is_elsewhere = Path(root).is_absolute() and not os.access(root, os.R_OK)
    return served_name if is_elsewhere and "/" in served_name else root
