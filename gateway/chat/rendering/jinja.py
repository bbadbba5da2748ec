"""Renders with the model's own chat template.

A history that the template takes whole gives the ids that transformers would. Any other is first
adapted to the template's habits.
"""

from __future__ import annotations

from typing import Any

from gateway.chat.families import spellings
from gateway.chat.messages import ChatInput, grammar_while_thinking
from gateway.chat.rendering import described_tools
from gateway.chat.rendering.base import CannotExtendError, Prompt, RendererSetup
from gateway.chat.rendering.call_markup import own_markup
from gateway.chat.rendering.endings import Endings
from gateway.chat.rendering.entries import EntryMaker
from gateway.chat.rendering.extending import Continuation, continuation, outline
from gateway.chat.rendering.habits import habits_of
from gateway.chat.rendering.markers import Markers
from gateway.chat.rendering.template import TemplateContext
from gateway.chat.rendering.writing import write_history
from gateway.errors import BadRequestError, quoted

_RESERVED = frozenset(
    {
        *("self", "messages", "conversations", "tools", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
    }
)


class JinjaRenderer:
    """The `Renderer` for any model that has a chat template."""

    def __init__(self, setup: RendererSetup) -> None:
        self._tokenizer = tokenizer = setup.tokenizer
        family, added = setup.family, tokenizer.added_tokens
        habits = habits_of(setup.templates, tokenizer.named_tokens)
        markup = family.calls or own_markup(added, habits.listing)
        self.knows_call_markup = habits.shape.writes_calls or markup is not None
        self._habits = habits = habits.with_call_markup(markup) if markup else habits
        self.template = habits.template
        self.thinking_switch = habits.efforts.switch
        self._grammar_allows_thinking = family.reasoning is not None

        ends = [*family.ends_turn, *family.hands_over]
        written = [habits.template.source, habits.sample, habits.example_call]
        written += [*described_tools.TAGS, *ends]
        if not habits.shape.writes_calls and habits.call_markup.argument:
            written += spellings(habits.call_markup.argument.open)
        # Where the markup of a reply also opens or ends turns, a history may keep none of it.
        turn_markup = habits.reply_texts.before_user
        is_safe = not any(m in turn_markup or m in ends for m in setup.reply_markers if m in added)
        self.markers = Markers(
            tokenizer,
            "\n".join([*written, *setup.reply_markers]),
            setup.reply_markers if is_safe else (),
        )

        self._endings = Endings.find(habits.reply_texts, self.markers)
        self.end_of_turn = added.get(self._endings.sampled or "")
        """The id with which the template ends an answer, if a model may stop at it."""
        self._other_ends = frozenset(added[t] for t in family.ends_turn if t in added)
        self._hands_over = frozenset(added[t] for t in family.hands_over if t in added)
        own_end = () if self.end_of_turn is None else (self.end_of_turn,)
        self.eos_ids = self._other_ends.union(self._hands_over, own_end)

    def check(self, chat: ChatInput) -> None:
        self._variables(chat)

    def render(self, chat: ChatInput) -> Prompt:
        habits, maker = self._habits, self._entry_maker()
        entries = list(map(maker.entry, chat.messages))
        orders, is_pinned = habits.orders, chat.pins_system_messages
        rules = orders.with_pinned_systems if is_pinned else orders.for_whole_prompts
        text = write_history(habits, entries, self._context(chat), rules)
        return self._encode(maker.digits.restore(text), chat)

    def extend(self, chat: ChatInput, known: int, last_id: int) -> Prompt:
        maker = self._entry_maker()
        stored = list(map(maker.entry, outline(chat.messages[:known])))
        for entry in stored:
            entry.is_stored = True
        new = list(map(maker.entry, chat.messages[known:]))
        after = continuation(self._habits, stored, new, self._context(chat))

        start, end = self._find_end(after, last_id)
        end_id = self._tokenizer.added_tokens[end]
        has_ended = last_id in self.eos_ids
        if end_id in self._hands_over and has_ended and last_id != end_id:
            raise CannotExtendError(
                "the model ended a turn that the template keeps open for a result"
            )
        closes_turn = end_id in self.eos_ids or end == self._endings.in_history
        stands_in = has_ended and last_id not in self._hands_over and closes_turn
        if not has_ended and last_id != end_id and not stored[-1].calls:
            start = 0  # The reply was cut, so we close its text. A call is never closed for it.
        prompt = self._encode(maker.digits.restore(after.text[start:]), chat)
        if last_id == prompt.ids[0] or (stands_in and not self._endings.opens_next_turn):
            del prompt.ids[0]  # The model has written it.
        return prompt

    def _find_end(self, after: Continuation, last_id: int) -> tuple[int, str]:
        """Where the template ends the stored reply, and with which token."""
        added = self._tokenizer.added_tokens
        for start, token in self.markers.places(after.text):
            if start + len(token) > after.closing_length:  # The reply has no end of its own.
                if after.text[after.closing_length : start].strip():
                    break
                return start, token
            if added[token] in self.eos_ids or token == self._endings.in_history:
                return start, token
            if added[token] == last_id and start + len(token) == after.closing_length:
                return start, token
        raise CannotExtendError("the template ends a reply with no special token")

    def _entry_maker(self) -> EntryMaker:
        shape = self._habits.shape
        arguments = shape.arguments if shape.writes_calls else "object or text"
        return EntryMaker(self.markers, shape.ids, arguments)

    def _encode(self, rendered: str, chat: ChatInput) -> Prompt:
        return Prompt.of_text(self.markers.encode(rendered), rendered, chat)

    def _context(self, chat: ChatInput) -> TemplateContext:
        escape_all = self.markers.escape_all
        return TemplateContext(
            [escape_all(tool.definition) for tool in chat.tools] or None,
            {name: escape_all(value) for name, value in self._variables(chat).items()},
            chat.opens_reply,
            chat.continues_last_message,
        )

    def _variables(self, chat: ChatInput) -> dict[str, Any]:
        """The request's own, and those that say how much to think."""
        if chat.documents and "documents" not in self.template.source:
            message = (
                "This model's chat template has no place for documents. Put them in a message."
            )
            raise BadRequestError(message, "documents")
        variables, efforts = chat.template_variables, self._habits.efforts
        if chat.reasoning_effort is not None:
            variables |= efforts.variables(chat.reasoning_effort)
        if chat.is_constrained and not self._grammar_allows_thinking:
            if efforts.is_turned_on(variables):
                raise grammar_while_thinking()
            variables |= efforts.off
        if taken := variables.keys() & (_RESERVED | self._tokenizer.named_tokens.keys()):
            message = f"{quoted(min(taken))} is not a variable that a request may set."
            raise BadRequestError(message, "chat_template_kwargs")
        return variables
