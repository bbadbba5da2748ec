"""A small prefix cache for a scripted engine, and the lines of vLLM's /metrics that tell of it."""

import asyncio
from collections import OrderedDict

BLOCK = 16


class PrefixCache:
    """Holds `capacity` tokens in whole blocks, and evicts the least recently used, as vLLM does.

    It prefills one prompt at a time, first come first served, and takes `seconds_per_token` for
    each token that it lacks. It reports `stated` as its capacity, if that is given.
    """

    def __init__(self, capacity, *, seconds_per_token=0.0, stated=None):
        self.capacity = capacity
        self.stated = capacity if stated is None else stated
        self.seconds_per_token = seconds_per_token
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._blocks = OrderedDict()
        self._prefilling = asyncio.Lock()

    async def prefill(self, prompt, salt=None):
        """Returns how many of the prompt's tokens were cached. The last one never is."""
        async with self._prefilling:
            cached = 0
            for key in _keys(prompt[:-1], salt):
                if key not in self._blocks:
                    break
                cached += BLOCK
            await asyncio.sleep((len(prompt) - cached) * self.seconds_per_token)
            self.store(prompt, salt)
            self.prompt_tokens += len(prompt)
            self.cached_tokens += cached
            return cached

    def store(self, ids, salt=None):
        for key in reversed(_keys(ids, salt)):  # So a history loses its end before its start.
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) * BLOCK > self.capacity:
            self._blocks.popitem(last=False)

    def clear(self):
        self._blocks.clear()

    def metrics(self, requests):
        config = f'enable_prefix_caching="True",engine="0",kv_cache_size_tokens="{self.stated}"'
        return (
            f"vllm:cache_config_info{{{config}}} 1.0\n"
            f'vllm:num_requests_running{{engine="0"}} {requests}\n'
            f'vllm:prompt_tokens_total{{engine="0"}} {self.prompt_tokens}\n'
            f'vllm:prompt_tokens_cached_total{{engine="0"}} {self.cached_tokens}\n'
        )


def _keys(ids, salt):
    """One for each whole block, which stands for all the ids up to its end."""
    keys = [hash(salt)]
    for end in range(BLOCK, len(ids) + 1, BLOCK):
        keys.append(hash((keys[-1], *ids[end - BLOCK : end])))
    return keys[1:]
