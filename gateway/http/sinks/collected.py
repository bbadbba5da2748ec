"""The sink of a reply that is not streamed."""

from __future__ import annotations

from gateway.http.send_json import send_json
from gateway.http.sinks.connected import ConnectedReply
from gateway.pacing import take_turn


class CollectedReply(ConnectedReply):
    """Sends one JSON value, once every choice has finished."""

    async def _respond(self) -> None:
        if error := await self._ended:
            raise error
        answer, count = self._answer, len(self._backlog)
        if answer.gather:
            for update in self._backlog.slices():
                await take_turn()
                self._exchange.check_connected()
                answer.gather(update)
        encoder = answer.encoder
        choices = map(encoder.choice, self._backlog.take())
        listed = list(choices) if count == 1 else encoder.long_values.one_by_one(choices)
        if answer.commit:
            await answer.commit(self._usage())
        await self._wait_for_charge()
        reply = encoder.collected(listed, self._usage())
        await send_json(self._exchange, reply, encoder.long_values, answer.headers)
