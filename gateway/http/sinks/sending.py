"""Picks the sink for an answer."""

from __future__ import annotations

from gateway.http.exchange import Exchange
from gateway.http.sinks.collected import CollectedReply
from gateway.http.sinks.streamed import StreamedReply
from gateway.serving.encoding import Answer


async def send_answer(exchange: Exchange, answer: Answer) -> None:
    """Run the job, and return once its reply has been sent."""
    generation = await answer.model.prepare(answer.job, exchange)
    sink = StreamedReply if answer.stream else CollectedReply
    await sink(exchange, generation, answer).run()
