"""A short GRPO loop through tokenwire, small enough for a CPU. docs/training.md says how to run it.

An agent of the OpenAI Agents SDK is asked for numbers, and learns to answer in digits alone. It
knows nothing of training: only its base URL names a conversation. Each batch is already under way
when the new weights load, so some turns span two versions.
"""

import argparse
import asyncio
import copy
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
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Pick a number.", "What is 12 + 30?"]
GROUP_SIZE = 6
LEARNING_RATE = 3e-5
CLIP = 0.2


async def play(client: AsyncOpenAI, question: str) -> float:
    """One rollout of two turns. Its reward is the share of digits in what the agent says."""
    settings = ModelSettings(temperature=0.9, max_tokens=5)
    model = OpenAIChatCompletionsModel(MODEL, client)
    agent = Agent("counter", instructions="Be brief.", model=model, model_settings=settings)
    first = await Runner.run(agent, question)
    history = [*first.to_input_list(), {"role": "user", "content": "Another number."}]
    said = first.final_output + (await Runner.run(agent, history)).final_output
    return sum(letter.isdigit() for letter in said) / max(len(said), 1)


async def collect(admin: httpx.AsyncClient, client: AsyncOpenAI, prefix: str) -> list[dict]:
    """Play a group of rollouts for each question, and export them with their rewards."""

    async def rollout(question: str, serial: int) -> None:
        path = f"/conversations/{prefix}{serial}"
        own_client = client.with_options(base_url=admin.base_url.join(f"{path}/v1"))
        metadata = {"question": question, "reward": await play(own_client, question)}
        (await admin.post(f"{path}/metadata", json={"metadata": metadata})).raise_for_status()

    await asyncio.gather(*map(rollout, QUESTIONS * GROUP_SIZE, range(len(QUESTIONS) * GROUP_SIZE)))
    query = {"prefix": prefix, "export": True, "mask_shared": True}
    reply = (await admin.get("/conversations", params=query)).raise_for_status()
    return [json.loads(line) for line in reply.iter_lines()]


def logprobs_of(network, branch: dict) -> torch.Tensor:
    """Of each id, in the distribution that was sampled. The first id gets 0."""
    if branch["logprobs_mode"] != "processed_logprobs":
        raise SystemExit("Start the engines with --logprobs-mode processed_logprobs.")
    ids = torch.tensor(branch["token_ids"])
    temperature = branch["turns"][0]["sampling"]["temperature"]
    rows = (network(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return torch.nn.functional.pad(rows.gather(1, ids[1:, None])[:, 0], (1, 0))


@torch.no_grad()
def largest_gap(networks: dict, branches: list[dict]) -> float:
    """Between the recorded logprobs and those of the weights that each span names."""
    gaps = []
    for branch in branches:
        spans = branch["weight_versions"]
        versions = {span["version"] for span in spans}
        ours = {version: logprobs_of(networks[version], branch) for version in versions}
        for span in spans:
            ids = slice(span["start"], span["end"])
            gaps += (ours[span["version"]][ids] - torch.tensor(branch["logprobs"][ids])).tolist()
    return max(map(abs, gaps))


def learn(network, optimizer, conversations: list[dict]) -> None:
    """One step. A rollout's advantage is its reward beside those for the same question."""
    for conversation in conversations:
        question, reward = (conversation["metadata"][key] for key in ("question", "reward"))
        group = [
            other["metadata"]["reward"]
            for other in conversations
            if other["metadata"]["question"] == question
        ]
        advantage = (reward - statistics.mean(group)) / (statistics.pstdev(group) + 1e-3)
        for branch in conversation["branches"]:
            sampled = torch.tensor(branch["mask"], dtype=torch.bool)
            # The recorded logprobs are those of whichever weights sampled each id.
            ratio = (logprobs_of(network, branch) - torch.tensor(branch["logprobs"]))[sampled].exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            (-gain.mean()).backward()
    optimizer.step()
    optimizer.zero_grad()


async def train(admin: httpx.AsyncClient, client: AsyncOpenAI, steps: int, folder: Path) -> None:
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    run, networks = secrets.token_hex(4), {}

    for step in range(steps + 1):
        version = f"{run}-{step}"
        network.save_pretrained(folder / version)
        networks = dict(list(networks.items())[-1:]) | {version: copy.deepcopy(network)}
        update = admin.post("/weights", json={"path": str(folder / version), "version": version})
        batch = collect(admin, client, f"{version}-")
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
            learn(network, optimizer, conversations)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gateway", nargs="?", default="http://127.0.0.1:8080")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--folder", type=Path, help="for checkpoints; the engines must read it")
    options = parser.parse_args()
    set_tracing_disabled(True)
    key = {"authorization": f"Bearer {os.environ['TOKENWIRE_ADMIN_KEY']}"}
    async with (
        httpx.AsyncClient(base_url=options.gateway, headers=key, timeout=600) as admin,
        AsyncOpenAI(base_url=options.gateway, api_key="none") as client,
    ):
        folder = options.folder or Path(tempfile.mkdtemp(prefix="grpo-"))
        await train(admin, client, options.steps, folder.resolve())


if __name__ == "__main__":
    asyncio.run(main())
