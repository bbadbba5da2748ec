"""A response object without its output: the request's settings, and how far it has come."""

from __future__ import annotations

import time
from typing import Any

from msgspec import Raw

from gateway.engines.base import Sampling
from gateway.errors import ApiError
from gateway.generation.job import Usage
from gateway.protocols.responses.errors import failure_of
from gateway.serving.json_text import to_json
from schemas import responses_tools as wire
from schemas.responses import ResponsesRequest, TextOptions

Json = dict[str, Any]


class Envelope:
    """A stream repeats all of this three times, so what may be long is encoded once."""

    def __init__(self, body: ResponsesRequest, id: str, model: str, sampling: Sampling) -> None:
        choice = body.tool_choice
        tools = [_tool(tool) for tool in body.tools if not wire.is_hosted(tool)]
        self._settled = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": Raw(to_json(body.instructions)),
            "previous_response_id": body.previous_response_id,
            "background": body.background,
            "tools": Raw(to_json(tools)),
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_tool_calls": body.max_tool_calls,
            "text": Raw(to_json(_text(body.text))),
            "reasoning": {
                "effort": body.reasoning.effort,
                "summary": body.reasoning.wanted_summary,
            },
            "max_output_tokens": body.max_output_tokens or body.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "top_logprobs": body.top_logprobs,
            "truncation": body.truncation,
            "service_tier": "default",
            "metadata": body.metadata or {},
            "user": body.user,
            "safety_identifier": body.safety_identifier,
            "prompt_cache_key": body.prompt_cache_key,
        }
        self._completed_at: int | None = None

    def json(self, status: str, usage: Usage, error: ApiError | None, *, is_stored: bool) -> Json:
        """`usage` is empty if it is not known yet."""
        if status == "completed" and self._completed_at is None:
            self._completed_at = int(time.time())
        is_cut = status == "incomplete"
        return self._settled | {
            "status": status,
            "completed_at": self._completed_at if status == "completed" else None,
            "error": failure_of(error) if error and status == "failed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": _usage(usage) if usage else None,
            "store": is_stored,
        }


def _tool(tool: wire.AnyTool) -> Json:
    if isinstance(tool, wire.BuiltInTool | wire.HostedTool):
        return tool.model_dump(exclude_none=True)
    shown: Json = {"type": tool.type, "name": tool.name, "description": tool.description}
    if isinstance(tool, wire.NamespaceTool):
        return shown | {"tools": list(map(_tool, tool.tools))}
    if isinstance(tool, wire.ResponsesFunctionTool):
        return shown | {"parameters": tool.parameters, "strict": tool.strict}
    return shown | {"format": tool.format and tool.format.model_dump(exclude_none=True)}


def _text(options: TextOptions) -> Json:
    given = options.format
    shown: Json = {"type": given.type}
    if given.definition is not None:
        shown |= {"name": given.name, "description": given.description, "strict": given.strict}
        shown["schema"] = given.definition
    return {"format": shown, "verbosity": options.verbosity or "medium"}


def _usage(usage: Usage) -> Json:
    """Clients need every count, so one that the engine did not tell is 0."""
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage.get("completion_tokens_details", {"reasoning_tokens": 0}),
        "total_tokens": usage["total_tokens"],
    }
