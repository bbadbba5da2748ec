"""A short GRPO loop through tokenwire, small enough for a CPU. docs/training.md says how to run it.

An agent of the OpenAI Agents SDK is asked for numbers, and learns to answer in digits alone. It
knows nothing of training: only its base URL names a conversation. Each batch is already under way
when the new weights load, so some turns span two versions.
"""

import argparse
import asyncio
import copy
import itertools
import json
import os
import secrets
import shutil
import statistics
import tempfile
from pathlib import Path

import httpx
import torch
from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Pick a number.", "What is 12 + 30?"]
TEMPERATURE = 0.9
LEARNING_RATE = 3e-5
CLIP = 0.2


async def play(client: AsyncOpenAI, question: str, seed: int) -> float:
    """One rollout of two turns. Its reward is the share of digits in what the agent says."""
    settings = ModelSettings(temperature=TEMPERATURE, max_tokens=5, extra_args={"seed": seed})
    model = OpenAIChatCompletionsModel(MODEL, client)
    agent = Agent("counter", instructions="Be brief.", model=model, model_settings=settings)
    first = await Runner.run(agent, question)
    history = [*first.to_input_list(), {"role": "user", "content": "Another number."}]
    said = first.final_output + (await Runner.run(agent, history)).final_output
    return sum(letter.isdigit() for letter in said) / max(len(said), 1)


async def collect(
    admin: httpx.AsyncClient, client: AsyncOpenAI, prefix: str, seeds: range
) -> list[dict]:
    """Play a rollout for each seed, and export them with their rewards."""

    async def rollout(question: str, seed: int) -> None:
        path = f"/conversations/{prefix}{seed}"
        own_client = client.with_options(base_url=admin.base_url.join(f"{path}/v1"))
        metadata = {"question": question, "reward": await play(own_client, question, seed)}
        (await admin.post(f"{path}/metadata", json={"metadata": metadata})).raise_for_status()

    await asyncio.gather(*map(rollout, itertools.cycle(QUESTIONS), seeds))
    query = {"prefix": prefix, "export": True, "mask_shared": True}
    reply = (await admin.get("/conversations", params=query)).raise_for_status()
    return [json.loads(line) for line in reply.iter_lines()]


def column(branches: list[dict], name: str) -> torch.Tensor:
    """A row for each branch, filled up with zeros."""
    return pad_sequence([torch.tensor(branch[name]) for branch in branches], batch_first=True)


def logprobs_of(network, branches: list[dict]) -> torch.Tensor:
    """Of each id, in the distribution that was sampled. The first id gets 0."""
    if any(branch["logprobs_mode"] != "processed_logprobs" for branch in branches):
        raise SystemExit("Start the engines with --logprobs-mode processed_logprobs.")
    ids = column(branches, "token_ids")
    rows = (network(ids).logits[:, :-1] / TEMPERATURE).log_softmax(-1)
    return torch.nn.functional.pad(rows.gather(2, ids[:, 1:, None])[..., 0], (1, 0))


@torch.no_grad()
def largest_gap(networks: dict, branches: list[dict]) -> float:
    """Between the recorded logprobs and those of the weights that each span names."""
    recorded = column(branches, "logprobs")
    ours = {version: logprobs_of(network, branches) for version, network in networks.items()}
    return max(
        (ours[span["version"]] - recorded)[row, span["start"] : span["end"]].abs().max().item()
        for row, branch in enumerate(branches)
        for span in branch["weight_versions"]
    )


def advantage_of(conversation: dict, conversations: list[dict]) -> float:
    """Its reward beside those of the other rollouts for the same question."""
    own, others = conversation["metadata"], [other["metadata"] for other in conversations]
    group = [other["reward"] for other in others if other["question"] == own["question"]]
    return (own["reward"] - statistics.mean(group)) / (statistics.pstdev(group) + 1e-3)


def learn(network, optimizer, conversations: list[dict]) -> None:
    """One step. The recorded logprobs are those of whichever weights sampled each id."""
    branches = [branch for each in conversations for branch in each["branches"]]
    advantages = torch.tensor(
        [[advantage_of(each, conversations)] for each in conversations for _ in each["branches"]]
    )
    ratios = (logprobs_of(network, branches) - column(branches, "logprobs")).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    optimizer.zero_grad()
    (-gains[column(branches, "mask") == 1].mean()).backward()
    optimizer.step()


async def train(admin: httpx.AsyncClient, client: AsyncOpenAI, options: argparse.Namespace) -> None:
    steps, size = options.steps, options.rollouts
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="grpo-"))).resolve()
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    run, networks = secrets.token_hex(4), {}

    for step in range(steps + 1):
        version = f"{run}-{step}"
        network.save_pretrained(folder / version)
        networks[version] = network
        update = admin.post("/weights", json={"path": str(folder / version), "version": version})
        batch = collect(admin, client, f"{version}-", range(step * size, (step + 1) * size))
        if step:
            batch = asyncio.create_task(batch)
            await asyncio.sleep(1)
        (await update).raise_for_status()
        conversations = await batch
        # An engine that restarts loads the current folder, so only earlier ones may go.
        shutil.rmtree(folder / f"{run}-{step - 1}", ignore_errors=True)

        branches = [branch for each in conversations for branch in each["branches"]]
        figures = {
            "step": step,
            "reward": statistics.mean(each["metadata"]["reward"] for each in conversations),
            "branches": len(branches),
            "mixed": sum(len({s["version"] for s in b["weight_versions"]}) > 1 for b in branches),
            "logprob_gap": largest_gap(networks, branches),
        }
        print(json.dumps(figures), flush=True)
        if step < steps:
            networks = {version: copy.deepcopy(network)}
            learn(network, optimizer, conversations)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gateway", nargs="?", default="http://127.0.0.1:8080")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rollouts", type=int, default=12, help="in each step")
    parser.add_argument("--folder", type=Path, help="for checkpoints; the engines must read it")
    options = parser.parse_args()
    set_tracing_disabled(True)
    key = {"authorization": f"Bearer {os.environ['TOKENWIRE_ADMIN_KEY']}"}
    async with (
        httpx.AsyncClient(base_url=options.gateway, headers=key, timeout=600) as admin,
        AsyncOpenAI(base_url=options.gateway, api_key="none") as client,
    ):
        await train(admin, client, options)


if __name__ == "__main__":
    asyncio.run(main())
