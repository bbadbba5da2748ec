"""A tiny chat tokenizer, made on the spot. English has tokens, and all else falls to bytes."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call with <tool_call>{"name": .., "arguments": ..}</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thought %}<think>{% endif %}
{%- endif %}"""
WORDS = (
    "Hello world red green blue yellow one two three four five six up down system user assistant"
)
PADDING_ROWS = 16


def make_toy_model(folder, words=WORDS, **generation_config):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([words, *words.split()], trainer)
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "TokenizersBackend",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
        },
        "config.json": {"vocab_size": tokenizer.get_vocab_size() + PADDING_ROWS},
        "generation_config.json": generation_config,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
