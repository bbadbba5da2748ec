"""The tags around a call's arguments, and what must follow each for it to count."""

from __future__ import annotations

from collections.abc import Collection

from gateway.chat.families import Calls, spellings
from gateway.chat.parsing.call_patterns import CallPatterns, name_in
from gateway.chat.parsing.cursor import Found
from gateway.chat.parsing.marks import ANY_MARK, CUT, ENDS, Marks
from gateway.chat.parsing.patterns import (
    AT_CUT,
    AT_END,
    NOTHING,
    Choices,
    Pattern,
    any_of,
    in_a_row,
    literal,
)


class TagSyntax:
    """The choices that a reader has inside one family's calls."""

    def __init__(
        self, calls: Calls, marks: Marks, message_ends: list[Pattern], *, is_strict: bool
    ) -> None:
        """If it `is_strict`, a grammar has written every tag, so none is missing or quoted."""
        assert calls.argument
        self.calls = calls
        self.marks = marks
        self.is_strict = is_strict
        self.skips_newline = spellings(calls.argument.open)[0].endswith("\n")
        p = CallPatterns(calls, marks)
        next_calls = p.confirmed([*p.firsts, *p.opens])
        unconfirmed = [*p.firsts, *p.opens]

        def at_edge(patterns: list[Pattern]) -> list[Pattern]:
            """With the newline that is markup, where the family writes one."""
            return [x.after_newline() for x in patterns if self.skips_newline] + patterns

        def unread(patterns: list[Pattern]) -> list[Pattern]:
            """In place of a closing tag. Unless a marker shows it, it must start a line."""
            clear = [x for x in patterns if x.has_marker and not self.skips_newline]
            return [literal("\n").before(patterns), *(NOTHING.before([x]) for x in clear)]

        ends = [*p.wrapper_closes, *unconfirmed, AT_END]
        self.between_values = Choices(
            close=p.closes,
            end=[NOTHING.before([end]) for end in ends],
            closes_element=p.argument_closes if calls.syntax == "elements" else [],
            opens=p.argument_opens,
        )
        no_text = any_of([*unconfirmed, AT_END, *message_ends])
        last_tags = [*p.closes, *in_a_row(p.closes, p.wrapper_closes), *p.wrapper_closes]
        next_key, unclosed = unread(p.argument_opens), unread(in_a_row(last_tags, [no_text]))
        closes = at_edge(p.argument_closes)
        cut_tag = Pattern(f"(?:[<{ANY_MARK}][^\n{ENDS}]{{0,300}})?{CUT}", "")
        cut = [x.before([cut_tag]) for x in closes]
        end_of_call = [x.before([*p.closes, *p.wrapper_closes]) for x in closes]
        quoted_call = [x for x in in_a_row(p.opens, p.argument_opens) if x.stands_out]
        self.in_value = Choices(
            end=[x.before([*p.argument_opens, *unconfirmed, AT_END]) for x in closes],
            end_of_call=end_of_call,
            cut=cut,
            next_key=next_key,
            unclosed=unclosed,
            quoted_call=quoted_call,
        )
        if is_strict:
            self.in_value = Choices(
                end=[x.before([*p.argument_opens, *p.closes]) for x in closes], cut=cut
            )
        self.after_likely_end = Choices(
            end_of_call=end_of_call,
            end_of_value=[x.before(p.argument_opens) for x in closes],
            call_with_values=quoted_call,
            other_start=[x for x in [*next_calls, *message_ends] if x.stands_out],
        )
        tags = [*p.argument_opens, *p.argument_closes]
        followers = [literal(x.first_letter) for x in tags] + [AT_END, AT_CUT]
        self.in_element = Choices(
            close=[x.before(followers) for x in p.argument_closes],
            unclosed=[] if is_strict else unclosed,
            next_key=[] if is_strict else next_key,
        )
        self.first_child = Choices(
            empty=[NOTHING.before(p.argument_closes)], child=[NOTHING.before(p.argument_opens)]
        )

    def key_in(self, found: Found, declared: Collection[str]) -> str:
        return name_in(found, "key", declared, self.calls)
