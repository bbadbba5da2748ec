"""Sends a recorded chat case through a whole gateway, whose engine emits the case's reply."""

from contextlib import ExitStack

from gateway.engines.base import Delta
from tests.support.chat_cases import Answer, in_steps, tokenizer_of
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import read_events


class CaseGateways(ExitStack):
    """One gateway for each tokenizer and template, with no other option given."""

    def __init__(self):
        super().__init__()
        self._gateways = {}

    def ask(self, case, sizes, *, stream):
        """`sizes` are those of the engine's steps."""
        tokenizer, key = tokenizer_of(case.folder), (case.folder, case.template)
        if key not in self._gateways:
            gateway = MemoryGateway(tokenizer, chat_template=case.template)
            self._gateways[key] = self.enter_context(gateway)
        gateway = self._gateways[key]
        (engine,) = gateway.engines
        engine.script = lambda request: script(case.reply_ids, request, sizes)

        response = gateway.http.post("/v1/chat/completions", json=case.request | {"stream": stream})
        if response.status_code != 200:
            return Answer(error=f"{response.status_code} {response.text}")
        if stream:
            events = [event.get("data", "[DONE]") for event in read_events(response)]
            bodies = [body for body in events if body != "[DONE]"]
        else:
            bodies = [response.json()]
        if "error" in bodies[-1]:
            return Answer(error=str(bodies[-1]))
        answer = Answer.of_choices(choice for body in bodies for choice in body["choices"])
        answer.prompt = tokenizer.decode(engine.last.prompt, skip_special_tokens=False)
        return answer

    def last_request(self, case):
        """What the engine for this case was last asked."""
        return self._gateways[case.folder, case.template].engines[0].last


def script(token_ids, request, sizes):
    """As an engine does, this ends at the first stop id. A reply with none was cut short."""
    stops = request.sampling.stop_token_ids
    end = next((at + 1 for at, token_id in enumerate(token_ids) if token_id in stops), None)
    if end:
        return in_steps(token_ids[:end], sizes)
    *steps, last = in_steps(token_ids, sizes)
    return [*steps, Delta("", last, finish_reason="length")]
