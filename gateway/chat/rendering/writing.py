"""Adapts a history to a template's habits, and renders it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from gateway.chat.rendering import described_tools
from gateway.chat.rendering.entries import Entry
from gateway.chat.rendering.habits import Habits
from gateway.chat.rendering.order import OrderRules, arrange
from gateway.chat.rendering.probing import USER
from gateway.chat.rendering.template import TemplateContext
from gateway.chat.rendering.tool_schemas import simpler_tools
from gateway.errors import BadRequestError


def write_history(
    habits: Habits, entries: list[Entry], context: TemplateContext, orders: list[OrderRules]
) -> str:
    """The prompt's text, by the first of `orders` with which the template takes the history."""
    shape = habits.shape
    described = None if habits.listing else context.tools
    has_calls = any(entry.calls for entry in entries)
    if has_calls and shape.writes_calls:
        entries = list(shape.split(entries))
    elif not shape.writes_calls and (has_calls or described):
        markup, results_too = habits.call_markup, not shape.writes_results
        entries = described_tools.calls_as_text(entries, markup, results_too=results_too)
    if described:
        entries = described_tools.with_description(entries, described, habits.example_call)
        context = replace(context, tools=None)

    def write(rules: OrderRules) -> str:
        arranged = arrange(entries, rules, shape, opens_reply=context.add_generation_prompt)
        if context.add_generation_prompt:
            arranged = shape.with_open_turn(arranged)
        is_unfilled = shape.blank_answer and rules.allows_empty_answers
        filling = replace(shape, blank_answer="") if is_unfilled else shape
        messages = filling.write(arranged, last_is_open=context.continue_final_message)
        return habits.template.render(messages, context)

    try:
        return write(orders[0])
    except BadRequestError:
        usable = _usable_context(habits, context)
    remaining = orders[1:] if usable is context else orders
    context = usable
    for rules in remaining[:-1]:
        with suppress(BadRequestError):
            return write(rules)
    return write(remaining[-1])


def _usable_context(habits: Habits, context: TemplateContext) -> TemplateContext:
    """`context` itself, unless the template fails on its tools. Raises if nothing helps."""
    messages = habits.shape.write([USER])
    trial = replace(context, add_generation_prompt=True, continue_final_message=False)
    if context.tools and not habits.template.attempt(messages, trial):
        for tools in simpler_tools(context.tools):
            if habits.template.attempt(messages, replace(trial, tools=tools)):
                return replace(context, tools=tools)
    habits.template.render(messages, trial)
    return context
