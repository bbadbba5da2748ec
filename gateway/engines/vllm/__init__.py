"""vLLM's engine core, owned by this process. All use of vLLM's private interface is here.

`vllm serve` puts an API server, `AsyncLLM` and an output processor in front of the core. We replace
those three, so what they enforce is either done again here or refused in `arguments`.

vLLM is optional and slow to import, so these modules import it only inside functions.
"""
