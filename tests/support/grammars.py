"""Each family's grammars under a real grammar library: what they accept, and random replies."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy
import pytest

from detok import Tokenizer
from gateway.chat.events import MessageBuilder
from gateway.chat.families import known_families, spellings
from gateway.chat.grammars.replies import ReplyGrammars
from gateway.chat.messages import ChatInput, Message, Text, Tool
from gateway.chat.parsing.base import TextOptions
from gateway.chat.parsing.family_format import FamilyFormat
from gateway.chat.rendering.base import Prompt
from tests.support.stand_ins import stand_in_source

EOS, OTHER_END = "<eos>", "<stop>"
_TOKEN = re.compile(
    r"\]<\]minimax\[>\[|｜DSML｜|<｜[^<>]+｜>|<\|[^<>]+>|<\w+\|>|\[/?[A-Z_]+\]"
    r"|</?(?:think|mm:think|tool_call|minimax:tool_call|arg_key|arg_value)>"
)
FAMILIES = [name for name, family in known_families().items() if family.calls]


def _object(required=(), **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)}


def tool(name, parameters, is_strict=True):
    return Tool(name, parameters, {"type": "function", "function": {"name": name}}, is_strict)


_NODE = _object(["n"], n={"type": "integer", "minimum": 1, "maximum": 9}, kids={"type": "array", "items": {"$ref": "#/$defs/N"}, "maxItems": 2})  # fmt: skip
TOOLS = [
    tool("ping", None),
    tool("tree", _object(["root"], root={"$ref": "#/$defs/N"}) | {"$defs": {"N": _NODE}}),
    tool(
        "put",
        _object(
            ["text", "unit"],
            on={"type": "boolean"},
            text={"type": "string"},
            unit={"enum": ["m", "42"]},
            code={"type": "string", "pattern": "^[a-c]{2}$"},
            size={"anyOf": [{"enum": [3, 50]}, {"type": "null"}]},
            tags={"type": "array", "items": {"type": "string", "minLength": 1}, "minItems": 1},
        ),
    ),
]
ANSWER = _object(["hour"], hour={"type": "integer", "minimum": 0, "maximum": 23})
_FREE = _object(["any"], any={}, counts={"type": "object", "additionalProperties": {"enum": [1]}})
_SHORT = _object(["a", "b"], a={"type": "string", "minLength": 2, "maxLength": 4}, b={"type": "string"})  # fmt: skip
CHOICES = {
    "bounded": {"tools": [tool("put", _SHORT)]},
    "bounded and required": {"tools": [tool("put", _SHORT)], "tool_choice": "required"},
    "free values": {"tools": [tool("put", _FREE)], "tool_choice": "required"},
    "not all strict": {"tools": [tool("put", {"type": "object"}, False), TOOLS[0]]},
    "required": {"tool_choice": "required"},
    "one call": {"tool_choice": "required", "parallel_calls": False},
    "strict": {},
    "allowed": {"allowed_tools": frozenset({"tree"}), "parallel_calls": False},
    "calls or answer": {"answer_grammar": {"json": json.dumps(ANSWER)}},
    "answer": {"answer_grammar": {"json": json.dumps(ANSWER)}, "tool_choice": "none"},
}


class Model:
    """A family on a vocabulary of bytes. Its markers are `special`, `ordinary` or `spelled`."""

    def __init__(self, name, markers):
        self.family = known_families()[name]
        tokens = [] if markers == "spelled" else _TOKEN.findall(" ".join(self.family.delimiters()))
        added = {EOS: True, OTHER_END: True} | dict.fromkeys(tokens, markers == "special")
        self.source = stand_in_source(added, eos_token=EOS)
        self.tokenizer = Tokenizer(self.source, speed_up=False)
        self.stop_ids = [self.tokenizer.added_tokens[OTHER_END]]
        self._format = FamilyFormat(self.family, self.tokenizer)
        self._grammars = ReplyGrammars(self.family, self.tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def request(self, ending="", **fields):
        """The chat, and its prompt, which has this ending."""
        fields = {"tools": TOOLS, "messages": [Message("user", (Text("Go."),))]} | fields
        return ChatInput(**fields), Prompt([5], ending)

    def grammar(self, chat, prompt):
        return self._grammars.grammar(chat, self._format.place_after(chat, prompt), prompt.ending)

    def parse(self, chat, prompt, ids):
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        parser = self._format.plan_parsing(
            chat, prompt, TextOptions(is_streamed=False)
        ).make_parser()
        builder = MessageBuilder()
        builder.add(parser.finish(ids, text, is_whole=True))
        return builder.message()

    def check(self, chat, prompt, ids):
        """A whole reply must parse to what the chat asks for. Returns its calls."""
        message = self.parse(chat, prompt, ids)
        calls = message.tool_calls
        schemas = {tool.name: tool.parameters or _object() for tool in chat.callable_tools}
        try:
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            assert calls or not chat.forces_call
            if chat.is_constrained and calls:
                assert not message.text.strip()
            elif chat.answer_grammar:
                jsonschema.validate(json.loads(message.text), ANSWER)
        except Exception as error:
            text = self.tokenizer.decode(ids, skip_special_tokens=False)
            raise AssertionError(f"{text!r} gave {message}") from error
        return calls


model_of = cache(Model)


class Xgrammar:
    """As vLLM sets it up for a structural tag."""

    def __init__(self, grammar, source, stop_ids):
        import xgrammar

        compiler, self._size = self._compiler(source)
        if "json" in grammar:
            compiled = compiler.compile_json_schema(grammar["json"])
        else:
            compiled = compiler.compile_structural_tag(grammar["structural_tag"])
        self._matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=list(stop_ids))
        self._mask = xgrammar.allocate_token_bitmask(1, self._size)

    @staticmethod
    @cache
    def _compiler(source):
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(source, vocab_size=len(source))
        return xgrammar.GrammarCompiler(info, max_threads=1), info.vocab_size

    def allowed(self):
        self._matcher.fill_next_token_bitmask(self._mask)
        bits = numpy.unpackbits(self._mask.numpy().view(numpy.uint8), bitorder="little")
        return bits[: self._size]

    def ends_with(self, token_id):
        assert self._matcher.accept_token(token_id)
        return self._matcher.is_terminated()


def local_grammar(grammar, source, stop_ids):
    from gateway.engines.local_grammars import LocalGrammar

    return LocalGrammar(grammar, _vocabulary(source), stop_ids)


@cache
def _vocabulary(source):
    import llguidance.hf

    return llguidance.hf.from_tokenizer(source)


LIBRARIES = [
    pytest.param(Xgrammar, marks=pytest.mark.vllm),
    pytest.param(local_grammar, marks=pytest.mark.slow),
]


def accepts(matcher, ids):
    """Whether they are a whole reply, of which the last is a stop id."""
    for at, token_id in enumerate(ids, 1):
        if not matcher.allowed()[token_id]:
            return False
        if matcher.ends_with(token_id):
            return at == len(ids)
    return False


def random_reply(model, chat, matcher, seed):
    """Its ids without the stop id, or None if it runs on. It often tries to write a delimiter."""
    chance, ids, planned = random.Random(seed), [], []
    delimiters = [re.sub(r"\{\w+\}", "put", text) for text in model.family.delimiters()]
    wishes = [model.encode(text) for text in [*delimiters, '"', "'", "]", "}", "{", OTHER_END]]
    eos_id = model.tokenizer.eos_id
    thought, is_free = model.family.reasoning, not (chat.is_constrained or model.family.text)
    closing = model.encode(spellings(thought.close)[0]) if thought and is_free else []
    while len(ids) < 1500:
        allowed = matcher.allowed()
        if len(closing) == 1 and not allowed[model.stop_ids[0]]:
            allowed[closing[0]] = 0  # In a call that a thought holds, it ends the thought instead.
        if not (planned and allowed[planned[0]]):
            fitting = [wish for wish in wishes if allowed[wish[0]]]
            free = [int(i) for i in numpy.flatnonzero(numpy.asarray(allowed)) if i != eos_id]
            plain = [i for i in free if model.tokenizer.token_bytes(i).isascii()] or free
            wished = fitting and chance.random() < (0.5 if len(free) > 50 else 0.1)
            planned = list(chance.choice(fitting)) if wished else [chance.choice(plain)]
        token_id = planned.pop(0)
        if matcher.ends_with(token_id):
            return ids
        ids.append(token_id)
    return None
