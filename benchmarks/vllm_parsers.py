"""vLLM's own reasoning and tool parsers, driven as its chat route drives them.

The request is vLLM's own type, and the parser adjusts it. vLLM's detokenizer makes the text, and
the route's own helpers make the deltas, the message and the finish reason.
"""

import logging
from functools import cache
from types import SimpleNamespace

from vllm.entrypoints.openai.chat_completion.message_assembly import assemble_chat_message_fields
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.parser import ParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from tests.support.chat_cases import Answer

logging.getLogger("vllm").setLevel(logging.CRITICAL)  # Parsers log a traceback for a bad call.

_cached = cache(get_cached_tokenizer)  # As in vLLM, or each parser would copy the vocabulary.


class VllmReply:
    """One request to a vLLM started with `--enable-auto-tool-choice` and these two parsers."""

    def __init__(self, tool_parser, reasoning_parser, tokenizer, body, prompt_ids):
        tokenizer = _cached(tokenizer)
        is_harmony = tool_parser == "openai"
        self._parser_class = ParserManager.get_parser(
            tool_parser, reasoning_parser, enable_auto_tools=True, is_harmony=is_harmony
        )
        self._route = {"enable_auto_tools": True, "parser_cls": self._parser_class}
        self._prompt_ids = prompt_ids
        request = ChatCompletionRequest(model="model", **body)
        variables = request.build_chat_params().chat_template_kwargs

        def new_parser():
            return self._parser_class(tokenizer, request.tools, chat_template_kwargs=variables)

        self._parser, adjuster = new_parser(), new_parser()
        adjuster.set_prompt_token_ids(prompt_ids)
        self._request = adjuster.adjust_request(request=request)
        sampling = self._request.to_sampling_params(1 << 20, {})
        started = SimpleNamespace(
            request_id="", prompt_token_ids=prompt_ids, prompt_embeds=None, sampling_params=sampling
        )
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, started)

    def collected(self, token_ids, finish_reason):
        self._parser.set_prompt_token_ids(self._prompt_ids)
        parsed = self._parser.parse(
            self._text_of(token_ids, finish_reason),
            self._request,
            enable_auto_tools=True,
            model_output_token_ids=token_ids,
        )
        fields = assemble_chat_message_fields(self._request, *parsed, **self._route)
        calls = [call.function.model_dump() for call in fields.tool_calls or ()]
        return Answer(
            content=fields.content or "",
            reasoning=fields.reasoning or "",
            calls=[{key: call[key] for key in ("name", "arguments")} for call in calls],
            finish_reason=resolve_finish_reason(finish_reason, self._request, bool(calls)),
        )

    def streamed(self, steps, finish_reason):
        return Answer.of_choices(
            {"delta": delta and delta.model_dump(), "finish_reason": finish}
            for delta, finish in self.deltas(steps, finish_reason)
        )

    def deltas(self, steps, finish_reason):
        processor = ChatStreamProcessor(self._request, self._parser, **self._route)
        for number, token_ids in enumerate(steps, 1):
            finish = finish_reason if number == len(steps) else None
            text = self._text_of(token_ids, finish)
            yield processor.step(text, token_ids, finish, self._prompt_ids)

    def _text_of(self, token_ids, finish_reason):
        self._detokenizer.update(token_ids, stop_terminated=finish_reason == "stop")
        return self._detokenizer.get_next_output_text(finish_reason is not None, delta=True)
