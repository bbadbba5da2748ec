"""What an engine must be asked so that an output goes on where another engine left it."""

from __future__ import annotations

from array import array

from msgspec.structs import replace

from detok import Tokenizer
from gateway.engines.base import EngineRequest, Grammar, why_it_cannot_move
from gateway.engines.tags.remainder import remainder


class Continuation:
    """A request, and the choice's own array of output ids, which grows as they are sent."""

    __slots__ = ("_output", "_rest_of_grammar", "_tokenizer", "request")

    def __init__(self, request: EngineRequest, output: array[int], tokenizer: Tokenizer) -> None:
        self.request = request
        self._output = output
        self._tokenizer = tokenizer
        self._rest_of_grammar: tuple[int, Grammar | None] = 0, None
        """For an output of this length. A stalled stream asks for it every second."""

    @property
    def is_costly(self) -> bool:
        """Whether any question here would first have to follow a grammar through the output."""
        has_grammar = bool(self.request.sampling.structured_outputs)
        return has_grammar and self._rest_of_grammar[0] != len(self._output)

    def lost_state(self, *, with_seed: bool = True) -> str | None:
        """As `why_it_cannot_move`, for the place that the output has reached."""
        sampling, output = self.request.sampling, self._output
        if not with_seed:
            sampling = replace(sampling, seed=None)
        grammar = sampling.structured_outputs
        if not grammar:
            return why_it_cannot_move(sampling)
        if state := why_it_cannot_move(replace(sampling, structured_outputs=None)):
            return state
        if self.is_costly:
            rest = remainder(grammar, output, self._tokenizer.token_bytes)
            self._rest_of_grammar = len(output), rest
        return None if self._rest_of_grammar[1] else why_it_cannot_move(sampling)

    def state_beyond_repair(self) -> str | None:
        """The sampler state that neither a move nor a replay would bring back."""
        sampling = self.request.sampling
        repeats_itself = sampling.temperature == 0 or sampling.seed is not None
        return self.lost_state() if self._output and not repeats_itself else None

    def next_request(self, *, may_replay: bool) -> tuple[EngineRequest, int]:
        """It, and how many ids it will repeat. Without `may_replay`, a seed is no cause to."""
        request, output = replace(self.request), self._output
        if output:
            request.sampling = sampling = replace(request.sampling, prompt_logprobs=None)
            if self.lost_state(with_seed=may_replay):
                return request, len(output)
            sampling.structured_outputs = self._rest_of_grammar[1]
            request.prompt = request.prompt + output.tolist()
            sampling.max_tokens -= len(output)
            sampling.min_tokens = max(0, sampling.min_tokens - len(output))
        return request, 0
