"""The `tokenwire` command."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, TypeVar

from pydantic import ValidationError

from gateway.errors import StartupError
from gateway.serving.request_log import reserve_standard_output
from gateway.settings import DEFAULT_MODEL, LoadSettings, Settings

_SettingsT = TypeVar("_SettingsT", bound=LoadSettings)


def main() -> None:
    arguments, vllm_arguments = sys.argv[1:], []
    if arguments[:1] == ["serve"] and "--" in arguments:
        cut = arguments.index("--")
        arguments, vllm_arguments = arguments[:cut], arguments[cut + 1 :]
    options = vars(_parser().parse_args(arguments))
    # Or transformers would warn that torch is missing, which a gateway has no use for.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Splitting a text over every core costs more CPU and 16 MB a core, to save under a millisecond.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    try:
        if options.pop("command") == "serve":
            _serve(options, vllm_arguments)
        else:
            _tokens(**options)
    except StartupError as error:
        sys.exit(f"tokenwire: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenwire", description="Exact token streams from vLLM.")
    parser.add_argument("--version", action="version", version=metadata.version("tokenwire"))
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser(
        "serve",
        help="Run the gateway.",
        usage="tokenwire serve [MODEL] [OPTIONS] [-- VLLM_ARGS...]",
        epilog="Every option is also TOKENWIRE_<OPTION> in the environment.",
        allow_abbrev=False,
    )
    for name in Settings.model_fields:
        _add_option(serve, name)

    tokens = commands.add_parser("tokens", help="Show how a text or a list of ids splits.")
    tokens.add_argument(
        "--model",
        "--tokenizer",
        default=os.getenv("TOKENWIRE_TOKENIZER") or os.getenv("TOKENWIRE_MODEL") or DEFAULT_MODEL,
        help="A Hub name or a folder. Default: %(default)s.",
    )
    for name in LoadSettings.model_fields:
        _add_option(tokens, name)
    given = tokens.add_mutually_exclusive_group(required=True)
    given.add_argument("text", nargs="?", metavar="TEXT")
    given.add_argument("--ids", help="Token ids, such as 1,2,3.")
    return parser


def _add_option(parser: argparse.ArgumentParser, name: str) -> None:
    field = Settings.model_fields[name]
    flag, text = "--" + name.replace("_", "-"), field.description or ""
    if name == "model":
        parser.add_argument(name, nargs="?", metavar="MODEL", help=text)
    elif field.annotation is bool:
        parser.add_argument(flag, action="store_true", default=None, help=text)
    elif field.default == []:
        parser.add_argument(flag, action="append", help=text)
    else:
        default = "" if field.default is None else f" Default: {field.default}."
        parser.add_argument(flag, help=text + default)


def _read_settings(kind: type[_SettingsT], options: Mapping[str, Any]) -> _SettingsT:
    """From the command line, and from the environment for what that leaves out."""
    try:
        return kind(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            name = str(problem["loc"][0])
            reason = f"--{name.replace('_', '-')} (or TOKENWIRE_{name.upper()}): {reason}"
        raise StartupError(reason) from None


def _serve(options: Mapping[str, Any], vllm_arguments: Sequence[str]) -> None:
    settings = _read_settings(Settings, options)
    if vllm_arguments and settings.upstream:
        raise StartupError("Arguments after -- are for --engine vllm, not for an upstream.")

    reserve_standard_output()
    if settings.upstream:
        _hide_torch()
    gc.set_threshold(20_000)  # Loading and serving make many objects, and few cycles.

    import uvloop

    from gateway.server.lifecycle import serve

    _set_up_logs()
    uvloop.run(serve(settings, vllm_arguments))


def _tokens(model: str, text: str | None, ids: str | None, **options: Any) -> None:
    settings = _read_settings(LoadSettings, options)
    _hide_torch()
    from gateway.engines.model_info import load_tokenizer
    from gateway.tokens import parse_ids, print_tokens

    token_ids = parse_ids(ids or "")
    tokenizer = load_tokenizer(model, settings.load_options)
    if text is not None:
        try:
            token_ids = tokenizer.encode(os.fsencode(text).decode())
        except UnicodeDecodeError:
            raise StartupError("TEXT is not valid UTF-8.") from None
    print_tokens(tokenizer, token_ids)


def _hide_torch() -> None:
    """transformers imports torch wherever it finds it, which takes seconds."""
    sys.modules["torch"] = None  # type: ignore[assignment]


def _set_up_logs() -> None:
    """To standard error. Standard output has the requests, as one JSON line each."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for logger in map(logging.getLogger, ("gateway", "detok")):
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
