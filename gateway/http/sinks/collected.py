"""The sink of a reply that is not streamed."""

from __future__ import annotations

from collections.abc import Iterable

from gateway.http.send_json import send_json
from gateway.http.sinks.connected import ConnectedReply
from gateway.pacing import take_turn


class CollectedReply(ConnectedReply):
    """Sends one JSON value, once every choice has finished."""

    async def _respond(self) -> None:
        if error := await self._ended:
            raise error
        encoder, count = self._encoder, len(self._backlog)
        choices: Iterable[object] = map(encoder.choice, self._backlog.take())
        if self._commit:  # What is committed is what the format has made of every choice.
            made = []
            for choice in choices:
                made.append(choice)
                await take_turn()
            choices = made
            await self._commit()
        listed = list(choices) if count == 1 else encoder.long_values.one_by_one(choices)
        reply = encoder.collected(listed, self._generation.usage())
        await send_json(self._exchange, reply, encoder.long_values, self._headers)
