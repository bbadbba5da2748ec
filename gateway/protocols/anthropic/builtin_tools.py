"""Definitions for the tools that clients run, but name only by a type such as `bash_20250124`.

Anthropic's models know these from training. Any other must be told, so each has the commands that
all of its versions share. `insert` is left out, as clients disagree on the name of its text.
"""

from __future__ import annotations

from typing import Any


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _command(*names: str) -> dict[str, Any]:
    return {"type": "string", "description": "What to do.", "enum": list(names)}


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


_FILE_FIELDS = {
    "path": _text("The absolute path of a file or, for view, of a folder."),
    "view_range": {
        "type": "array",
        "description": "For view: the first and last line to show, counted from 1.",
        "items": {"type": "integer"},
    },
    "file_text": _text("For create: the whole text of the file."),
    "old_str": _text("For str_replace: the exact text to replace. It must occur once."),
    "new_str": _text("For str_replace: what takes its place."),
}

DEFINITIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "bash": (
        "Runs a command in a bash shell, which keeps its state between calls.",
        _object(
            {
                "command": _text("The command line. Give it unless you restart."),
                "restart": {"type": "boolean", "description": "Start a new shell instead."},
            }
        ),
    ),
    "text_editor": (
        "Views, creates and edits text files, and lists folders.",
        _object(
            {"command": _command("view", "create", "str_replace"), **_FILE_FIELDS},
            *("command", "path"),
        ),
    ),
    "memory": (
        "Keeps your notes between conversations, as files in the folder /memories. View that "
        "folder before you start a task, and write down what you will need again.",
        _object(
            {
                "command": _command("view", "create", "str_replace", "delete", "rename"),
                **_FILE_FIELDS,
                "old_path": _text("For rename, in place of path: the present path."),
                "new_path": _text("For rename: the new path."),
            },
            "command",
        ),
    ),
}
"""The description and the input's schema, by a type without its date."""
