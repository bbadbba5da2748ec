"""How the local engine picks each id."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from gateway.engines.base import Sampling
from gateway.engines.local_grammars import LocalGrammar


class RefusedError(Exception):
    """The request asks for something that this engine cannot do."""


class Sampler:
    """One request's way from logits to an id, in vLLM's order."""

    def __init__(self, sampling: Sampling, prompt: list[int], vocabulary: Any) -> None:
        self._sampling = sampling
        self._ids = torch.tensor([prompt])
        self._prompt_length = len(prompt)
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)
        self._grammar = None
        if grammar := sampling.structured_outputs:
            self._grammar = LocalGrammar(grammar, vocabulary, sampling.stop_token_ids)
        self.grammar_has_ended = False

        self._penalties = transformers.LogitsProcessorList()
        if sampling.min_tokens and sampling.stop_token_ids:
            self._penalties.append(
                transformers.MinNewTokensLengthLogitsProcessor(
                    len(prompt), sampling.min_tokens, sampling.stop_token_ids
                )
            )
        if sampling.repetition_penalty != 1:
            penalty = float(sampling.repetition_penalty)
            self._penalties.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))

        self._warpers = transformers.LogitsProcessorList()
        if sampling.temperature:
            # Like vLLM, stay clear of temperatures that would overflow the logits.
            temperature = max(float(sampling.temperature), 0.01)
            self._warpers.append(transformers.TemperatureLogitsWarper(temperature))
            if sampling.min_p:
                self._warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
            if sampling.top_k:
                self._warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self._warpers.append(transformers.TopPLogitsWarper(sampling.top_p))

    def choose(self, logits: Any) -> tuple[int, Any]:
        """The id, and a row of the logits that it was drawn from."""
        sampling = self._sampling
        scores = logits[None].clone()
        if self._grammar:
            allowed = torch.frombuffer(self._grammar.allowed(), dtype=torch.uint8)
            scores[0, allowed == 0] = -torch.inf
        if kept := sampling.allowed_token_ids:
            scores, unmasked = torch.full_like(scores, -torch.inf), scores
            scores[0, kept] = unmasked[0, kept]
            if scores.max() == -torch.inf:
                raise RefusedError("The grammar allows none of allowed_token_ids.")
        if bias := sampling.logit_bias:
            scores[0, list(bias)] += torch.tensor(list(bias.values()))
        scores = self._penalties(self._ids, scores)
        if sampling.presence_penalty or sampling.frequency_penalty:  # transformers has neither.
            seen, counts = self._ids[0, self._prompt_length :].unique(return_counts=True)
            scores[0, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._grammar and scores.max() == -torch.inf:
            raise RefusedError("The grammar is complete before min_tokens is reached.")

        if sampling.temperature:
            scores = self._warpers(self._ids, scores)
            chosen = torch.multinomial(scores.softmax(-1), 1, generator=self._random)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        self._ids = torch.cat([self._ids, chosen], dim=1)
        token_id = int(chosen)
        if self._grammar:
            self.grammar_has_ended = self._grammar.ends_with(token_id)
        return token_id, scores
