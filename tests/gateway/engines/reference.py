"""Prints, as JSON, what transformers itself makes of the prompts that the local engine is given.

It is a program so that the tests' own processes need not import torch.
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.servers import MODEL

network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def greedy(text, penalty):
    prompt = tokenizer.encode(text)
    output = network.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, repetition_penalty=penalty
    )
    return {"prompt": prompt, "penalty": penalty, "ids": output[0, len(prompt) :].tolist()}


def scored(prompt):
    with torch.no_grad():
        rows = network(torch.tensor([prompt])).logits[0].log_softmax(-1)
    return {"prompt": prompt, "scores": [rows[i, id_].item() for i, id_ in enumerate(prompt[1:])]}


cases = {
    "long": greedy("Once upon a time, " * 54, 1.0),
    "penalized": greedy("Once upon a time, " * 3, 1.3),
    "scored": scored(list(range(1000, 1270))),
}
print(json.dumps(cases))
