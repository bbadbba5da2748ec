"""Grammars of every kind for the local engine. llguidance enforces them, given as Lark."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from gateway.engines.base import Grammar
from gateway.engines.tags.formats import as_format
from gateway.engines.tags.lark import for_llguidance, to_lark


class GrammarError(Exception):
    """Its message says why a grammar cannot be enforced."""


class LocalGrammar:
    """One request's place in its grammar."""

    def __init__(self, grammar: Grammar, vocabulary: Any, stop_ids: Collection[int]) -> None:
        if vocabulary is None:
            raise GrammarError("The local engine cannot enforce a grammar with this tokenizer.")
        self._name = "JSON schema" if "json" in grammar else "grammar"
        try:
            lark = for_llguidance(to_lark(as_format(grammar), _read_ebnf))
        except (ValueError, RecursionError) as error:
            raise self._refusal(str(error)) from None
        self._matcher = llguidance.LLMatcher(vocabulary, lark, log_level=0)
        self._end_ids = {vocabulary.eos_token, *stop_ids}
        self._check()

    def allowed(self) -> bytearray:
        """A byte for each id, which is 0 if the id may not come next.

        llguidance knows one EOS. As in vLLM, every stop id may end a whole output, and no other.
        """
        allowed = bytearray(self._matcher.compute_logit_bias())
        self._check()
        may_end = self._matcher.is_accepting()
        for token_id in self._end_ids:
            allowed[token_id] = may_end
        return allowed

    def ends_with(self, token_id: int) -> bool:
        """Take the next id, and say whether it ends the output."""
        if token_id in self._end_ids:
            return True
        self._matcher.consume_token(token_id)
        self._check()
        return False

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._refusal(self._matcher.get_error())

    def _refusal(self, reason: str) -> GrammarError:
        return GrammarError(f"The {self._name} cannot be enforced: {reason[:300]}")


def _read_ebnf(text: str) -> str:
    try:
        return str(gbnf_to_lark(text))
    except Exception as error:  # It raises no narrower type.
        raise ValueError(str(error)) from None
