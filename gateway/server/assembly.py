"""The parts of a running gateway, which routes reach through their request."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from hashlib import sha256

from detok import Tokenizer
from gateway.budget import Budget
from gateway.chat.chat import Chat
from gateway.conversations.conversations import Conversations
from gateway.engines.model_info import ModelInfo
from gateway.errors import BadRequestError, UnavailableError
from gateway.generation.admission import Admission
from gateway.generation.planning import Planner
from gateway.http.clients import Clients
from gateway.http.sinks.resumable import ResumableStreams
from gateway.scheduling.pool import Pool
from gateway.serving.metrics import Metrics
from gateway.serving.request_log import RequestLog
from gateway.settings import Settings


@dataclass(frozen=True, slots=True)
class Served:
    """All that depends on the model, which is known only once an engine is up."""

    info: ModelInfo
    tokenizer: Tokenizer
    planner: Planner
    chat: Chat | None
    since: int = field(default_factory=lambda: int(time.time()))

    def require_chat(self) -> Chat:
        if self.chat is None:
            message = "This model has no chat template. Start the server with --chat-template."
            raise BadRequestError(message, "messages")
        return self.chat


class Gateway:
    """One of each part, for the life of the process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._has_several_keys = settings.has_several_keys
        self.budget = Budget(settings.max_buffered_bytes, has_several_keys=self._has_several_keys)
        self.clients = Clients(settings, self.budget)
        self.pool = Pool(settings)
        self.metrics = Metrics(self.pool)
        self.admission = Admission(settings, self.pool, self.metrics)
        self.resumable = ResumableStreams(settings)
        self.conversations = Conversations(settings)
        self.request_log = RequestLog()
        self.requests_open = 0
        """Those that a drain waits for: HTTP requests on trusted connections."""
        self._served: Served | None = None

    @property
    def has_model(self) -> bool:
        return self._served is not None

    @property
    def served(self) -> Served:
        if self._served is None:
            raise UnavailableError("loading", "The engine is not ready yet.")
        return self._served

    def cache_salt(self, owner: str, given: str | None) -> str | None:
        """The salt for engines. Keys that shared a cache could time it for each other's prompts."""
        if not self._has_several_keys:
            return given
        return sha256(f"{owner} {given or ''}".encode()).hexdigest()

    def serve(self, info: ModelInfo, tokenizer: Tokenizer) -> None:
        if name := self.settings.served_model_name:
            info.names = list(dict.fromkeys([name, *info.names]))
        planner = Planner(info, tokenizer, self.pool, self.admission.max_choices)
        self._served = Served(
            info, tokenizer, planner, Chat.load(tokenizer, planner, self.settings)
        )
