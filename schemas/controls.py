"""The bodies and queries of a trainer's routes. All but `/weights` and `/engines` are vLLM's."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from schemas.base import Schema, only

_NO_CONTROL_CHARACTER = r"^[^\x00-\x1f\x7f]*$"

Name = Annotated[
    str, StringConstraints(min_length=1, max_length=256, pattern=_NO_CONTROL_CHARACTER)
]
Path = Annotated[
    str,
    StringConstraints(
        strip_whitespace=True, min_length=1, max_length=4096, pattern=_NO_CONTROL_CHARACTER
    ),
]


def _example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class WeightsRequest(Schema):
    """A checkpoint for every engine of one model."""

    model_config = _example(path="/checkpoints/step-7", version="step-7")

    path: Path
    """A folder that each engine can read."""
    version: Annotated[Name, BeforeValidator(lambda v: str(v) if type(v) is int else v)]
    """Its name in `weight_versions`. A number, such as a step, becomes its digits."""
    mode: Literal["keep", "wait"] = "keep"
    """Streams in flight go on under the new weights, or finish first."""
    model: str | None = None


class FailedEngine(BaseModel, use_attribute_docstrings=True):
    """An engine that takes no requests until it has loaded the weights."""

    engine: str
    error: str


class WeightsReply(BaseModel, use_attribute_docstrings=True):
    """Every engine that serves has the new weights."""

    version: str
    updated: list[str]
    failed: list[FailedEngine]


class EngineCard(BaseModel, use_attribute_docstrings=True):
    """One engine, as this gateway last heard of it."""

    name: str
    url: str | None
    """Null for one in this process."""
    is_serving: bool
    why_out: str | None
    is_paused: bool | None
    weight_version: str | None
    adapters: list[str]


class EngineList(BaseModel, use_attribute_docstrings=True):
    """A model's engines, and the weights that they should have."""

    version: str | None
    path: str | None
    engines: list[EngineCard]


class VersionRequest(Schema):
    """A name for weights that a trainer has sent to the engines itself."""

    model_config = _example(new_version="step-7")

    new_version: Name
    model: str | None = None


class LoadAdapterRequest(Schema):
    """A LoRA adapter for every engine."""

    model_config = _example(lora_name="sql", lora_path="/adapters/sql")

    lora_name: Name
    lora_path: Path
    load_inplace: bool = False
    """Replace the adapter that has this name."""
    is_3d_lora_weight: Annotated[bool, only(False)] = False
    model: str | None = None
    """The model to load it on."""


class UnloadAdapterRequest(Schema):
    """An adapter to take from every engine."""

    model_config = _example(lora_name="sql")

    lora_name: Name
    lora_int_id: int | None = None
    """As in vLLM, the name alone decides."""
    model: str | None = None


class InitTransferRequest(Schema):
    """As the engine's transfer backend takes it."""

    init_info: dict[str, Any]


class UpdateTransferRequest(Schema):
    """As the engine's transfer backend takes it."""

    update_info: dict[str, Any] | list[dict[str, Any]]


class FinishTransferRequest(Schema):
    """The body may be left out."""

    weight_version: Name | None = None
    baseline: Annotated[dict[str, str] | None, only()] = None


class ModelQuery(Schema):
    """The base of every query. As in vLLM, a parameter that is not known is ignored."""

    model_config = ConfigDict(strict=False, extra="ignore")

    model: str | None = None


class PauseQuery(ModelQuery):
    """As at vLLM's `/pause`."""

    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


class SleepQuery(ModelQuery):
    """As at vLLM's `/sleep`."""

    level: Annotated[int, Field(ge=0, le=2)] = 1
    mode: Literal["abort", "wait", "keep"] = "abort"
    reset_connector: Annotated[bool, only("true", "True", "1")] = True


class WakeQuery(ModelQuery):
    """As at vLLM's `/wake_up`."""

    tags: Annotated[list[Name], Field(max_length=16)] = []


class ResetQuery(ModelQuery):
    """As at vLLM's `/reset_prefix_cache`."""

    reset_running_requests: bool = False
    reset_external: bool = False


class WorldSizeQuery(ModelQuery):
    """As at vLLM's `/get_world_size`."""

    include_dp: bool = True
