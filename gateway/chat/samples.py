"""Replies that we have a model's own template write, to learn how the model writes its own."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from os.path import commonprefix

from msgspec.structs import replace

from detok import Tokenizer
from gateway.chat.events import MessageBuilder
from gateway.chat.messages import ChatInput, Message, Part, Reasoning, Text, Tool, ToolCall
from gateway.chat.parsing.base import ReplyFormat, TextOptions
from gateway.chat.rendering.base import Prompt, Renderer
from gateway.errors import BadRequestError

QUESTION, THOUGHT, ANSWER, VALUE = "Where is it?", "Pondering.", "Answering.", "Somewhere"
_ARGUMENTS = {"count": 2, "place": VALUE}
_CALL = ToolCall("abcdefghi", "look_up", _ARGUMENTS)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "place": {"type": "string", "description": "Where."},
    },
    "required": list(_ARGUMENTS),
}
_FUNCTION = {"name": _CALL.name, "description": "Looks.", "parameters": _PARAMETERS}
_TOOL = Tool(_CALL.name, _PARAMETERS, {"type": "function", "function": _FUNCTION})


@dataclass(frozen=True, slots=True)
class Sample:
    """A prompt, and the reply that the template writes after it."""

    chat: ChatInput
    prompt: Prompt
    reply: str
    """Up to its last word, such as the answer or a call's last value."""
    ending: str
    """All that follows that word, with the end of the turn."""

    def reads_back(
        self,
        reply_format: ReplyFormat,
        tokenizer: Tokenizer,
        end_ids: set[int],
        end_of_turn: str,
    ) -> bool:
        """Whether a parser finds just those parts that the template has written.

        `end_of_turn` is what follows a plain answer. It is left out if none of `end_ids` shows
        where the model stops, as only the engine may know that token.
        """
        # In one piece, as SentencePiece puts a space before each text that it encodes.
        text = self.reply + self.ending
        ids = tokenizer.encode(text, add_special_tokens=False)
        start = len(tokenizer.encode(self.reply, add_special_tokens=False))
        if end_ids.isdisjoint(ids[start:]):
            ids = tokenizer.encode(text.removesuffix(end_of_turn), add_special_tokens=False)
        ids[start:] = takewhile(lambda token_id: token_id not in end_ids, ids[start:])
        plan = reply_format.plan_parsing(self.chat, self.prompt, TextOptions())
        builder = MessageBuilder()
        builder.add(plan.make_parser().finish(ids, tokenizer.decode(ids), is_whole=True))
        found = builder.message()
        return (
            found.reasoning.strip() == (THOUGHT if THOUGHT in self.reply else "")
            and found.text.strip() == (ANSWER if ANSWER in self.reply else "")
            and [(call.name, call.parsed_arguments()) for call in found.tool_calls]
            == ([(_CALL.name, _ARGUMENTS)] if VALUE in self.reply else [])
        )


@dataclass(frozen=True, slots=True)
class Samples:
    """Each is None if the template refuses such a reply, or leaves its last part out."""

    answer: Sample | None
    thought_and_answer: Sample | None
    thought_and_call: Sample | None

    @classmethod
    def of(cls, renderer: Renderer, tokenizer: Tokenizer) -> Samples:
        thought, answer = Reasoning(THOUGHT), Text(ANSWER)
        return cls(
            _sample(renderer, tokenizer, (answer,), ANSWER),
            _sample(renderer, tokenizer, (thought, answer), ANSWER),
            _sample(renderer, tokenizer, (thought, _CALL), VALUE),
        )

    @property
    def written(self) -> str:
        """All of their text."""
        each = (self.answer, self.thought_and_answer, self.thought_and_call)
        return "\n".join(sample.reply + sample.ending for sample in each if sample)


def _sample(
    renderer: Renderer, tokenizer: Tokenizer, parts: tuple[Part, ...], last_word: str
) -> Sample | None:
    chat = ChatInput(
        messages=[Message("user", (Text(QUESTION),))],
        tools=[_TOOL] if _CALL in parts else [],
        reasoning_effort="high",
    )
    answered = [*chat.messages, Message("assistant", parts)]
    try:
        prompt_ids = renderer.render(chat).ids
        whole_ids = renderer.render(replace(chat, messages=answered, opens_reply=False)).ids
    except BadRequestError:
        return None
    prompt, whole = (
        tokenizer.decode(ids, skip_special_tokens=False).rpartition(QUESTION)[2]
        for ids in (prompt_ids, whole_ids)
    )
    if not whole.startswith(prompt):  # It opens a thought that the history leaves out, say.
        prompt = commonprefix([prompt, whole])  # noqa: RUF071 (These are not paths.)
        prompt = prompt[: max(map(prompt.rfind, "\n>]")) + 1]
    before, word, ending = whole[len(prompt) :].rpartition(last_word)
    return Sample(chat, Prompt(prompt_ids, prompt), before + word, ending) if word else None
