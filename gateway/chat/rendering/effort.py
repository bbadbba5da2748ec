"""Turns `reasoning_effort` into the variables that a template reads."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from gateway.chat.rendering.probing import USER, Probe
from gateway.chat.rendering.template import Json

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "no_think"),
)
_NO_LEVEL = "qzlevel"


@dataclass(frozen=True, slots=True)
class Efforts:
    """What one template takes. All is empty for a model that cannot reason."""

    on: Json
    """The variables that turn thinking on."""
    off: Json
    level_variable: str | None
    levels: tuple[str, ...]
    is_on_by_default: bool

    @property
    def switch(self) -> Json:
        """The least that makes the model think. Some templates have a level and no switch."""
        return {} if self.is_on_by_default else self.on or self.variables("medium")

    def variables(self, effort: str) -> Json:
        if effort == "none" and self.off:
            return dict(self.off)
        if self.level_variable is None:
            return dict(self.on)
        return self.on | {self.level_variable: self._nearest(effort)}

    def is_turned_on(self, variables: Json) -> bool:
        return any(variables.get(name, off) not in (off, None) for name, off in self.off.items())

    def _nearest(self, effort: str) -> str:
        """Of two that are equally near, the higher. The template judges any other word."""
        if effort not in LEVELS:
            return effort
        wanted = LEVELS.index(effort)
        return min(reversed(self.levels), key=lambda level: abs(LEVELS.index(level) - wanted))


def learn_efforts(probe: Probe) -> Efforts:
    source = probe.template.source

    def prompt(variables: Json) -> str:
        return replace(probe, context=replace(probe.context, variables=variables)).text(USER)

    def is_quoted(value: str) -> bool:
        return bool(re.search(f"[\"']{value}[\"']", source))

    on: Json = {}
    off: Json = {}
    for name, yes, no in _SWITCHES:
        if name in source and name not in on and (no is False or is_quoted(no)):
            with_it, without = prompt({name: yes}), prompt({name: no})
            if with_it and without and with_it != without:
                on[name], off[name] = yes, no

    is_on_by_default = prompt({}) == prompt(on)
    for name in filter(source.__contains__, _LEVEL_VARIABLES):
        prompts = {level: prompt(on | {name: level}) for level in LEVELS}
        other = prompt(on | {name: _NO_LEVEL})
        levels = [level for level in LEVELS if prompts[level] and (level != "none" or not off)]
        distinct = [level for level in levels if prompts[level] != other]
        if _NO_LEVEL in other.lower():  # It writes any word, and its model knows the usual ones.
            levels = [lv for lv in levels if lv in ("low", "medium", "high") or is_quoted(lv)]
        elif other and distinct:  # It falls back on a default for a word that it does not know.
            defaults = [level for level in levels if level not in distinct and is_quoted(level)]
            lower = levels[: levels.index(distinct[0])]
            levels = [level for level in levels if level in distinct + (defaults or lower)]
        if distinct and levels:
            is_on_by_default &= "none" not in levels or prompts["none"] != prompt({})
            return Efforts(on, off, name, tuple(levels), is_on_by_default)
    return Efforts(on, off, None, (), is_on_by_default)
