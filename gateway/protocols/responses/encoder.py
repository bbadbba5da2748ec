"""A reply's parts as a response: its numbered events, or the one object that they add up to."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from gateway.chat.events import PartDelta, PartEvent, PartStart
from gateway.chat.messages import Message
from gateway.errors import ApiError
from gateway.generation.job import Update, Usage, WeightSpan
from gateway.protocols.provenance import weight_versions
from gateway.protocols.responses import output
from gateway.protocols.responses.envelope import Envelope, Json
from gateway.protocols.responses.events import DONE, encode_event
from gateway.protocols.responses.ids import Place
from gateway.protocols.responses.logprobs import TokenScores
from gateway.protocols.responses.output import Event, OutputItem
from gateway.protocols.responses.stored import listed_input
from gateway.protocols.responses.tools import Toolbox
from gateway.protocols.stored_responses import INPUT, OUTPUT, RESPONSE
from gateway.serving.encoding import ReplyContext
from gateway.serving.keeping import Keeping
from gateway.serving.long_values import LongValues
from gateway.serving.open_part import NUMBER_GAP, TEXT_GAP, OpenPart
from schemas.responses import ResponsesRequest
from schemas.responses_items import Item

_VALUES_PER_ITEM = 64
_WHOLE_ENDINGS = ("stop", "tool_calls")


@dataclass(frozen=True, slots=True)
class Order:
    """What a request tells its encoder."""

    id: str
    body: ResponsesRequest
    items: list[Item]
    """The body's input, with what its references stand for."""
    toolbox: Toolbox
    keep: Keeping | None


class ResponseEncoder:
    """Makes an item of each part. A collected reply goes the same way, but makes no events."""

    has_fast_path = False

    def __init__(self, order: Order, context: ReplyContext) -> None:
        body, request = order.body, context.job.requests[0]
        self.long_values = LongValues()
        self._order = order
        self._envelope = Envelope(body, order.id, context.model_name, request.sampling)
        self._prompt_ids = request.prompt
        self._token_ids = array("I") if body.return_token_ids else None
        self._versions: list[WeightSpan] | None = None
        self._scores = None
        if body.shows_logprobs:
            ids_as_names = body.return_tokens_as_token_ids
            self._scores = TokenScores(context, body.top_logprobs, ids_as_names=ids_as_names)
        self._numbers = count()
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._held: output.BuiltInCallItem | None = None
        """In place of `_open`, for an item that nobody hears of until it ends."""
        self._last_events: list[Event] = []
        """Those of the last step. They get their numbers in `ending`, unless storing fails."""
        self._events: list[Event] | None = None
        """Those of the current step, or None if nobody is sent any."""
        self._unsent: list[str] = []
        """What the open item has gained in the current step, which is one delta."""
        self._has_started = False
        self._has_cut_call = False
        self._status = "in_progress"
        self._error: ApiError | None = None
        if order.keep is not None:
            # A cycle would keep the request in memory until the next garbage collection.
            order.keep.documents = partial(ResponseEncoder._documents, weakref.proxy(self))

    def event(self, update: Update, events: list[PartEvent]) -> bytes:
        self._events = made = [] if update.finish_reason else self._first_events()
        self.gather(update, events)
        self._send_delta()
        if update.finish_reason:
            self._last_events = made
            return b""
        return self._encode(made)

    def open_part(self, index: int) -> OpenPart | None:
        item, needs_ids = self._open, self._scores is not None or self._token_ids is not None
        if item is None or needs_ids or isinstance(item, output.CustomCallItem):
            return None
        event = encode_event(item.delta(TEXT_GAP), NUMBER_GAP)
        return OpenPart(event, self._numbers, item.text.write)

    def waiting(self) -> bytes:
        """Clients take a response object for all output so far, so an empty delta is far less."""
        if not self._has_started:
            return self._encode(self._first_events())
        if self._open is not None:
            return self._encode([self._open.delta("")])
        if self._status != "in_progress":
            return b""
        return self._encode([("in_progress", {"response": self.response({})})])

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        events = self._first_events()
        if error is None:
            events += self._last_events
        else:
            self._error = error
            self._status = "cancelled" if error.code == "cancelled" else "failed"
            if self._open is not None:
                self._open.status = "incomplete"
        name = "incomplete" if self._status == "cancelled" else self._status  # It has no event.
        return self._encode([*events, (name, {"response": self.response(usage)})]) + DONE

    def gather(self, update: Update, events: list[PartEvent]) -> None:
        if self._token_ids is not None:
            self._token_ids.fromlist(update.token_ids)
        if self._scores is not None:
            self._scores.add(update)
        is_cut = update.finish_reason not in (None, *_WHOLE_ENDINGS)
        for event in events:
            if isinstance(event, PartDelta):
                self._grow(event)
            elif isinstance(event, PartStart):
                self._start(event)
            else:
                is_cut_text = is_cut and event is events[-1] and event.kind != "call"
                self._has_cut_call |= event.is_cut
                self._end("incomplete" if event.is_cut or is_cut_text else "completed")
        if update.finish_reason:
            self._versions = weight_versions(update)
            self._status = "incomplete" if is_cut or self._has_cut_call else "completed"
            if not self._items:  # Agents ask again and again for a reply that has no item.
                self._start(PartStart("text"))
                self._end(self._status)

    def choice(self, update: Update, message: Message) -> Json:
        return {}

    def collected(self, choices: Any, usage: Usage) -> Json:
        return self.response(usage)

    def response(self, usage: Usage) -> Json:
        """The response object as it stands."""
        return self._without_output(usage) | {"output": self._output()}

    def _documents(self, usage: Usage) -> Json:
        order = self._order
        listed = listed_input(order.id, order.items, self.long_values)
        return {
            RESPONSE: self._without_output(usage),
            OUTPUT: self._output(),
            INPUT: self.long_values.list(listed, len(order.items), _VALUES_PER_ITEM),
        }

    @property
    def _is_stored(self) -> bool:
        return self._order.keep is not None and self._order.keep.is_kept

    def _without_output(self, usage: Usage) -> Json:
        response = self._envelope.json(self._status, usage, self._error, is_stored=self._is_stored)
        if self._token_ids is not None and self._status != "in_progress":
            for name, ids in ("prompt_token_ids", self._prompt_ids), ("token_ids", self._token_ids):
                response[name] = self.long_values.list(ids, len(ids))
        if self._order.body.return_weight_versions and self._status != "in_progress":
            response["weight_versions"] = self._versions
        return response

    def _output(self) -> Any:
        items = self._items.copy()
        if len(items) > 1 and self._scores is not None:
            return self.long_values.one_by_one(item.json() for item in items)
        return self.long_values.list((item.json() for item in items), len(items), _VALUES_PER_ITEM)

    def _first_events(self) -> list[Event]:
        if self._has_started:
            return []
        self._has_started = True
        response = self._envelope.json("in_progress", {}, None, is_stored=self._is_stored)
        fields: Json = {"response": response | {"output": []}}
        return [("created", fields), ("in_progress", fields)]

    def _encode(self, events: Iterable[Event]) -> bytes:
        return b"".join([encode_event(event, next(self._numbers)) for event in events])

    def _start(self, start: PartStart) -> None:
        place, values = Place(self._order.id, "output", len(self._items)), self.long_values
        item: OutputItem
        if start.kind == "text":
            item = output.MessageItem(place, values, self._scores)
        elif start.kind == "reasoning":
            is_summary = self._order.body.reasoning.wanted_summary
            item = (output.SummaryItem if is_summary else output.ReasoningItem)(place, values)
        else:
            tool = self._order.toolbox.client_name(start.name)
            if tool.kind == "built-in":
                self._held = output.BuiltInCallItem(place, values, start.call_id, tool)
                return
            make = output.CustomCallItem if tool.kind == "custom" else output.FunctionCallItem
            item = make(place, values, start.call_id, tool)
        self._add(item)

    def _add(self, item: OutputItem) -> None:
        self._open = item
        self._items.append(item)
        if self._events is not None:
            self._events += item.opening()

    def _grow(self, delta: PartDelta) -> None:
        item, text = self._open, delta.text
        if self._scores is not None and text:
            if isinstance(item, output.MessageItem):
                item.token_positions.extend(self._scores.read(text))
            elif delta.kind == "reasoning":
                self._scores.read(text)
            else:
                self._scores.skip(text)
        if self._held is not None:
            self._held.text.write(text)
        else:
            self._write(item.reader.feed(text) if isinstance(item, output.CustomCallItem) else text)

    def _write(self, text: str) -> None:
        assert self._open is not None
        if text:
            self._open.text.write(text)
            if self._events is not None:
                self._unsent.append(text)

    def _send_delta(self) -> None:
        if self._unsent:
            assert self._open is not None and self._events is not None
            self._events.append(self._open.delta("".join(self._unsent)))
            self._unsent.clear()

    def _end(self, status: str) -> None:
        if held := self._held:
            self._held, can_run = None, held.settle(is_whole=status == "completed")
            self._add(held)
            if not can_run and self._events is not None:
                self._unsent.append(held.text.getvalue())
        item = self._open
        assert item is not None
        if isinstance(item, output.CustomCallItem):
            self._write(item.reader.finish())
        self._send_delta()
        item.status, self._open = status, None
        if self._events is not None:
            self._events += item.closing()
