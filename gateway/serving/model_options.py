"""What the operator says of one model: by options if there is only one, else in `--models`."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FilePath, ValidationError

from gateway.errors import StartupError
from gateway.files import read_text

_Text = Annotated[str, Field(min_length=1)]


class ModelOptions(BaseModel, extra="forbid", frozen=True, str_strip_whitespace=True):
    """Each field is also the option of that name."""

    tokenizer: _Text | None = None
    revision: _Text | None = None
    trust_remote_code: bool = False
    chat_template: FilePath | None = None
    reply_format: _Text | None = None
    served_model_name: _Text | None = None
    conversation_namespace: _Text | None = None

    @property
    def load_options(self) -> dict[str, Any]:
        """As transformers names them."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def as_flags(self) -> str:
        """Those that are set, for a message."""
        given = self.model_dump(exclude_defaults=True)
        return " and ".join(f"--{name.replace('_', '-')}" for name in given)

    def names_for(self, served: list[str]) -> list[str]:
        """The names of a model that its engines serve under these."""
        return list(dict.fromkeys(filter(None, [self.served_model_name, *served])))


def read_model_options(path: Path) -> dict[str, ModelOptions]:
    """The tables of a `--models` file, by the name that heads each."""
    try:
        tables = tomllib.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise StartupError(f"--models {path}: {error}") from None
    models = {name: _read_table(path, name, table) for name, table in tables.items()}
    for field in ("served_model_name", "conversation_namespace"):
        taken = {name: name for name in models} if field == "served_model_name" else {}
        for name, options in models.items():
            if (value := getattr(options, field)) and taken.setdefault(value, name) != name:
                message = f"{name!r} and {taken[value]!r} cannot share the {field} {value!r}."
                raise StartupError(f"--models {path}: {message}")
    return models


def _read_table(path: Path, name: str, table: object) -> ModelOptions:
    where = f"--models {path}: [{name}]"
    if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
        raise StartupError(f'{where}: Head each table with a name in quotes, as ["org/model-1.5"].')
    try:
        return ModelOptions(**{key.replace("-", "_"): value for key, value in table.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"]
        if problem["type"] == "extra_forbidden":
            reason = f"The keys are {', '.join(ModelOptions.model_fields)}."
        raise StartupError(f"{where} {problem['loc'][0]}: {reason}") from None
