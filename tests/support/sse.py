"""Reading the native route's streams."""

import contextlib
import json
import socket
from dataclasses import dataclass, field

import httpx

from schemas.common import ErrorReply
from schemas.native import GenerateEvent


def read_events(response):
    """Each event as a dict of its SSE fields, with `data` parsed. A comment has the key ""."""
    event = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            event[name] = json.loads(value) if name == "data" and value != "[DONE]" else value
        elif event:
            yield event
            event = {}


@dataclass
class Streamed:
    events: list = field(default_factory=list)
    usage: dict | None = None
    error: dict | None = None
    comments: int = 0

    @classmethod
    def of(cls, events):
        result = cls()
        for event in events:
            assert result.usage is None and result.error is None, "An event came after the end"
            if "" in event:
                result.comments += 1
            elif event.get("event") == "done":
                result.usage = event["data"]["usage"]
            elif event.get("event") == "error":
                result.error = ErrorReply(**event["data"]).error.model_dump()
            else:
                GenerateEvent(**event["data"])
                result.events.append(event["data"])
        assert result.usage or result.error, "The stream ended silently"
        return result

    def choice(self, index):
        return Streamed([event for event in self.events if event["index"] == index])

    def joined(self, name):
        return [item for event in self.events for item in event[name]]

    @property
    def ids(self):
        return self.joined("token_ids")

    @property
    def text(self):
        return "".join(self.joined("text"))

    @property
    def ending(self):
        return self.events[-1].get("finish_reason"), self.events[-1].get("stop_reason")


def generate(server, headers=None, **body):
    with server.http.stream("POST", "/v1/generate", json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        return Streamed.of(read_events(response))


@contextlib.contextmanager
def unread_stream(server, path, body):
    """A reply that soon backs up. Left to itself, a kernel may buffer 32 MB of one."""
    small = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)])
    with httpx.Client(transport=small, timeout=60) as client:
        with client.stream("POST", server.url + path, json=body) as response:
            yield response


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return ErrorReply(**response.json()).error
