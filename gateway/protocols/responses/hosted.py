"""A history's calls to the tools that OpenAI defines, as ordinary calls and results.

The model cannot call a hosted tool, but it should know what another server did and found with one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gateway.chat.messages import ToolCall, ToolResult
from gateway.protocols.responses.built_in import call_of_item
from gateway.serving.json_text import to_json
from schemas.responses_items import HostedItem

_RUN_BY_THE_SERVER = (
    *("web_search_call", "file_search_call", "code_interpreter_call"),
    *("image_generation_call", "mcp_call"),
)
"""One such item holds both the call and its result."""
_RESULT_FIELDS = ("status", "results", "result", "outputs", "output", "error")
_IMAGE_FIELDS = {"image_generation_call": "result", "computer_call_output": "output"}


class HostedParts(NamedTuple):
    """What the model is shown of one item."""

    call: ToolCall | None
    result: ToolResult | None
    left_out: str | None
    """The name of what it is not shown: the item, or one of its fields."""


def parts_of_hosted(item: HostedItem) -> HostedParts:
    kind, fields = item.type, dict(item.model_extra or {})
    call_id = item.call_id or item.id
    left_out = None
    if fields.pop(_IMAGE_FIELDS.get(kind, ""), None):
        left_out = f"input[type={kind}].{_IMAGE_FIELDS[kind]}"
    if kind.endswith("_call_output"):
        return HostedParts(None, _result(call_id, fields), left_out)
    if not kind.endswith("_call"):
        return HostedParts(None, None, f"input[type={kind}]")
    outcome = {name: fields.pop(name) for name in _RESULT_FIELDS if name in fields}
    is_answered = kind in _RUN_BY_THE_SERVER
    name = kind.removesuffix("_call")
    call = call_of_item(call_id, name, fields) or ToolCall(call_id, name, fields)
    return HostedParts(call, _result(call_id, outcome) if is_answered else None, left_out)


def _result(call_id: str | None, fields: dict[str, Any]) -> ToolResult:
    output = fields.get("output")
    is_only_text = isinstance(output, str) and fields.keys() <= {"output", "status"}
    is_only_text &= fields.get("status", "completed") == "completed"
    return ToolResult(call_id or "", str(output) if is_only_text else to_json(fields).decode())
