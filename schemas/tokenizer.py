"""The routes that describe the model and its tokenizer, in vLLM's shapes."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, model_validator

from schemas.base import Schema
from schemas.common import TokenIds
from schemas.messages import Messages, TemplateFields


class TokenizeRequest(TemplateFields):
    """A text in `prompt`, or a chat in `messages`, to turn into token ids."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "철수라는"}]})

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    """True for `prompt`. A chat template writes its own."""
    count_only: bool = False
    """Leave `tokens` out."""
    return_token_strs: bool = False
    """Add each token's text. Part of a character is written `bytes:\\xNN`."""

    @model_validator(mode="after")
    def _one_input(self) -> TokenizeRequest:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens goes with prompt; a chat template writes its own")
        if self.messages is None and self.model_fields_set & TemplateFields.model_fields.keys():
            raise ValueError("Tools and template options go with messages, not with prompt")
        return self


class TokenizeReply(BaseModel):
    """The token ids and their number. `max_model_len` is the model's context length."""

    count: int
    max_model_len: int
    tokens: list[int] | None = None
    token_strs: list[str] | None = None


class DetokenizeRequest(Schema):
    """Token ids to turn into text."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [504, 3575, 282]}]})

    model: str | None = None
    tokens: TokenIds
    skip_special_tokens: bool = False


class DetokenizeReply(BaseModel):
    """The text of the ids."""

    prompt: str


class TokenizerInfo(BaseModel):
    """The tokenizer's named special tokens, its chat template and its size."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    vocab_size: int
    max_model_len: int


class ModelCard(BaseModel):
    """A model or a LoRA adapter. Its `id` is what a request gives as `model`."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: Literal["tokenwire"] = "tokenwire"
    root: str
    parent: str | None
    """The base model, for a LoRA adapter."""
    max_model_len: int
    served_model: str | None
    """The model's first name, which its aliases and adapters share.

    This and `parent` are null for a team that may use only the adapter.
    """

    # As Anthropic's clients read it.
    type: Literal["model"] = "model"
    display_name: str
    created_at: str
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int
    max_tokens: int


class ModelList(BaseModel):
    """The models and LoRA adapters that are served."""

    object: Literal["list"] = "list"
    data: list[ModelCard]
    has_more: bool
    first_id: str | None
    last_id: str | None
