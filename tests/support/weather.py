"""A scripted model for agents: it thinks, calls a tool, reads the result, thinks and answers.

It samples one letter at a time, which no tokenizer would. So a prompt that starts with the ids of
an earlier turn was extended, and not encoded again.
"""

import contextlib
import json
import re

from harness.scripted import ScriptedVllm
from harness.servers import tokenwire

KEY = "test-key"
FIRST_THOUGHT = "I need one look up."
LAST_THOUGHT = "The two agree."
ARGUMENTS = {"city": "Paris"}
FORECAST = {"city": "Paris", "sky": "sunny"}
PROSE = "It is sunny."
END_OF_TURN = 3
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call with <tool_call>{"name": .., "arguments": ..}</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{%- if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{%- else %}{{ m.content or '' }}{% endif %}
{%- for c in m.tool_calls %}<tool_call>
{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def offered_tools(prompt):
    """The functions that the prompt describes, by name."""
    listed = re.search(r"</tool_call>: (.*?)<\|im_end\|>", prompt)
    functions = [tool["function"] for tool in json.loads(listed[1])] if listed else []
    return {function["name"]: function for function in functions}


class WeatherModel:
    """A gateway, and the engine behind it. `write` makes a reply's text from its prompt's."""

    def __init__(self, gateway, engine, tokenizer):
        self.gateway, self.engine, self.tokenizer = gateway, engine, tokenizer

    def play(self, write):
        self.engine.reset()
        self.sampled = []

        def script(body):
            self.sampled.append(self.spell(write(self.text_of(body))))
            return self.sampled[-1]

        self.engine.script = script

    def spell(self, text):
        pieces = re.findall(r"</?think>|</?tool_call>|.", text, re.DOTALL)
        encoded = (self.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
        return [*(token_id for ids in encoded for token_id in ids), END_OF_TURN]

    def text_of(self, body):
        return self.tokenizer.decode(body["token_ids"], skip_special_tokens=False)

    @property
    def prompts(self):
        return [self.text_of(body) for body in self.engine.requests]

    def extends(self, later, earlier):
        """Whether one prompt starts with another and the very ids that were sampled after it."""
        known = self.engine.requests[earlier]["token_ids"] + self.sampled[earlier]
        return self.engine.requests[later]["token_ids"][: len(known)] == known


@contextlib.contextmanager
def serve(toy_folder, toy, scratch):
    template = scratch / "weather.jinja"
    template.write_text(TEMPLATE)
    with ScriptedVllm(toy_folder, toy) as engine:
        options = ("--upstream", engine.url, "--chat-template", template, "--api-key", KEY)
        with tokenwire(*options) as gateway:
            gateway.http.headers["authorization"] = f"Bearer {KEY}"
            yield WeatherModel(gateway.ready(), engine, toy)
            assert "Traceback" not in gateway.log
