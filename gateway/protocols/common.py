"""What the native protocol and OpenAI's share: the sampling fields, and the shape of an error."""

from __future__ import annotations

from typing import Any

from detok import Tokenizer
from gateway.engines.model_info import CONFIGURABLE
from gateway.errors import ApiError, BadRequestError
from gateway.generation.options import GenerationOptions
from gateway.generation.truncation import Truncation
from gateway.protocols.grammars import decode_grammar
from gateway.serving.long_values import LongValues
from schemas.common import GenerationFields, SamplerFields

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    """OpenAI's shape. Every route has it, unless its protocol gives another."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if error.status >= 500 else kind,
            "param": error.param,
            "code": error.code,
        }
    }


def decode_sampler(body: SamplerFields) -> GenerationOptions:
    return GenerationOptions(
        model=body.model,
        max_tokens=body.max_tokens,
        min_tokens=body.min_tokens,
        sampler={
            name: value for name in CONFIGURABLE if (value := getattr(body, name)) is not None
        },
        seed=body.seed,
        logit_bias={int(token_id): bias for token_id, bias in body.logit_bias.items()},
        allowed_token_ids=body.allowed_token_ids,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def decode_options(body: GenerationFields) -> GenerationOptions:
    options = decode_sampler(body)
    options.n = body.n
    options.stop = body.stop
    options.skip_special_tokens = body.skip_special_tokens
    options.include_stop = body.include_stop_str_in_output
    options.grammar = decode_grammar(body)
    if (length := body.truncate_prompt_tokens) == 0:
        message = "truncate_prompt_tokens of 0 would leave no prompt."
        raise BadRequestError(message, "truncate_prompt_tokens")
    if length is not None:
        options.truncation = Truncation(None if length == -1 else length, body.truncation_side)
    return options


def bytes_of(tokenizer: Tokenizer, token_ids: list[int], long_values: LongValues) -> Any:
    """The value of a choice's `bytes` field."""
    each = (list(tokenizer.token_bytes(token_id)) for token_id in token_ids)
    return long_values.list(each, len(token_ids), 4)


def token_name(data: bytes) -> str:
    """A token's text. Part of a character has none, and is written as OpenAI writes it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
