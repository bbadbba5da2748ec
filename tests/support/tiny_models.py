"""Tiny random checkpoints for the toy tokenizer, and what transformers makes of them.

transformers runs in a child, so that the tests' own processes need not import torch.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness.servers import QUIET, ROOT
from tests.support.toy import make_toy_model

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
RANK = 8


class TinyModels:
    """Each method runs the function of its name below. Paths are strings."""

    def __init__(self, folder):
        self._folder = folder
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | QUIET,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._child.communicate()

    @cache  # noqa: B019
    def checkpoint(self, seed, **sizes):
        folder = self._folder / "-".join(map(str, ["model", seed, *sizes]))
        folder.mkdir()
        return self._call("checkpoint", str(make_toy_model(folder)), seed, sizes)

    @cache  # noqa: B019
    def adapter(self, base, seed):
        """A LoRA adapter, and a checkpoint of `base` with that merged in."""
        return self._call("adapter", base, f"{base}-adapter-{seed}", seed)

    def patch(self, base, folder):
        """Writes version 1 for vLLM's sparse_disk transfer. Gives a checkpoint with that applied."""
        return self._call("patch", base, folder)

    def logprobs(self, path, prompt, output, temperature=1.0):
        return self._call("logprobs", path, prompt, output, temperature)

    def _call(self, *call):
        print(json.dumps(call), file=self._child.stdin, flush=True)
        return json.loads(self._child.stdout.readline())


def checkpoint(folder, seed, sizes):
    with open(f"{folder}/config.json") as file:
        sizes = json.load(file) | SIZES | sizes
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**sizes, initializer_range=0.1, eos_token_id=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def adapter(base, folder, seed):
    torch.manual_seed(seed)
    network, tensors = transformers.LlamaForCausalLM.from_pretrained(base), {}
    for name, module in network.named_modules():
        if name.endswith(("q_proj", "v_proj")):
            down = torch.randn(RANK, module.in_features) * 0.2
            up = torch.randn(module.out_features, RANK) * 0.2
            module.weight.data = module.weight.data + up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    network.save_pretrained(f"{folder}-merged")
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    with open(f"{folder}/adapter_config.json", "w") as file:
        json.dump({"r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "v_proj"]}, file)
    return folder, f"{folder}-merged"


def patch(base, folder):
    from vllm.distributed.weight_transfer import sparse_disk_engine as sparse

    network, name = transformers.LlamaForCausalLM.from_pretrained(base), "model.norm.weight"
    weight, indices = network.get_parameter(name), torch.arange(0, 64, 2)
    weight.data = weight.data.index_fill(0, indices, 3.0)
    change = sparse.SparseWeightPatch(
        name=name, indices=indices, values=weight[indices], full_shape=tuple(weight.shape)
    )
    sparse.save_sparse_patches([change], folder, 1)
    network.save_pretrained(f"{base}-patched")
    return f"{base}-patched"


def logprobs(path, prompt, output, temperature):
    network = transformers.LlamaForCausalLM.from_pretrained(path)
    logits = network(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(output)), output].tolist()


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr  # vLLM logs to standard output.

    import torch
    import transformers
    from safetensors.torch import save_file

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=replies, flush=True)
