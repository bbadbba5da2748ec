"""One tool loop with a typed answer in each Python client, as its own manual would write it.

Each line of input names a loop, an address and whether to stream. Each line of output has the
answer and the reasoning that the client ended up with, and the cities that the tool was asked for.
"""

import asyncio
import json
import os
import sys
import traceback
from functools import partial

import pydantic

MODEL = "toy"
INSTRUCTIONS = "Be brief."
QUESTION = "Weather in Paris?"
asked = []


class Forecast(pydantic.BaseModel):
    city: str
    sky: str


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return "sunny, 21 °C"


PARAMETERS = pydantic.TypeAdapter(get_weather).json_schema()
FUNCTION = {"type": "function", "name": "get_weather", "parameters": PARAMETERS}


def thoughts_of_items(items):
    return [part.text for item in items if item.type == "reasoning" for part in item.content]


def thoughts_of_blocks(messages):
    return [b.thinking for message in messages for b in message.content if b.type == "thinking"]


def results_of(items):
    return [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": get_weather(**json.loads(item.arguments)),
        }
        for item in items
        if item.type == "function_call"
    ]


async def openai_loop(stream, *, is_chained=False):
    from openai import OpenAI

    def ask(**more):
        options = {"model": MODEL, "instructions": INSTRUCTIONS, "tools": [FUNCTION]} | more
        if not stream:
            return responses.parse(**options, text_format=Forecast)
        with responses.stream(**options, text_format=Forecast) as events:
            return events.get_final_response()

    responses = OpenAI().responses
    question = {"role": "user", "content": QUESTION}
    first = ask(input=[question])
    if is_chained:
        last = ask(input=results_of(first.output), previous_response_id=first.id)
    else:
        last = ask(input=[question, *first.output, *results_of(first.output)])
    return last.output_parsed, thoughts_of_items([*first.output, *last.output])


async def anthropic_loop(stream):
    from anthropic import Anthropic

    def ask():
        tool = {"name": "get_weather", "input_schema": PARAMETERS}
        options = {"model": MODEL, "max_tokens": 1024, "system": INSTRUCTIONS, "tools": [tool]}
        if not stream:
            return client.messages.parse(**options, messages=history, output_format=Forecast)
        with client.messages.stream(**options, messages=history, output_format=Forecast) as events:
            return events.get_final_message()

    client, history = Anthropic(), [{"role": "user", "content": QUESTION}]
    first = ask()
    use = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
    history.append({"role": "assistant", "content": first.content})
    history.append({"role": "user", "content": [result]})
    last = ask()
    return last.parsed_output, thoughts_of_blocks([first, last])


async def anthropic_runner(stream):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        system=INSTRUCTIONS,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[beta_tool(get_weather)],
        output_format=Forecast,
        stream=stream,
    )
    replies = [turn.get_final_message() if stream else turn for turn in runner]
    return replies[-1].parsed_output, thoughts_of_blocks(replies)


async def agents_sdk(stream, **options):
    from agents import Agent, Runner, function_tool

    model, tools = f"openai/{MODEL}", [function_tool(get_weather)]
    agent = Agent("a", instructions=INSTRUCTIONS, model=model, tools=tools, output_type=Forecast)
    if stream:
        result = Runner.run_streamed(agent, QUESTION, **options)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, QUESTION, **options)
    items = [item for response in result.raw_responses for item in response.output]
    return result.final_output, thoughts_of_items(items)


async def pydantic_ai_loop(provider, stream):
    from pydantic_ai import Agent

    agent = Agent(
        f"{provider}:{MODEL}", instructions=INSTRUCTIONS, tools=[get_weather], output_type=Forecast
    )
    if stream:
        async with agent.run_stream(QUESTION) as result:
            answer = await result.get_output()
    else:
        result = await agent.run(QUESTION)
        answer = result.output
    parts = [part for message in result.all_messages() for part in message.parts]
    # Reasoning that is no summary is among a part's details.
    return answer, [
        part.content or "".join(part.provider_details["raw_content"])
        for part in parts
        if part.part_kind == "thinking"
    ]


async def langchain_loop(provider, stream, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(MODEL, model_provider=provider, **options)
    agent = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS, response_format=Forecast)
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    if stream:
        events = agent.stream(question, stream_mode=["messages", "values"])
        state = [value for mode, value in events if mode == "values"][-1]
    else:
        state = agent.invoke(question)
    blocks = [block for message in state["messages"] for block in message.content_blocks]
    return state["structured_response"], [
        block["reasoning"] for block in blocks if block.get("reasoning")
    ]


async def litellm_loop(stream):
    import litellm

    def ask(*items):
        options = {"instructions": INSTRUCTIONS, "tools": [FUNCTION], "text_format": Forecast}
        reply = litellm.responses(list(items), f"openai/{MODEL}", stream=stream, **options)
        return list(reply)[-1].response if stream else reply

    question = {"role": "user", "content": QUESTION}
    first = ask(question)
    items = [item.model_dump() for item in first.output]
    last = ask(question, *items, *results_of(first.output))
    answer = Forecast.model_validate_json(last.output_text)
    return answer, thoughts_of_items([*first.output, *last.output])


LOOPS = {
    "openai": openai_loop,
    "openai, chained": partial(openai_loop, is_chained=True),
    "anthropic": anthropic_loop,
    "anthropic, tool runner": anthropic_runner,
    "agents": agents_sdk,
    "agents, chained": partial(agents_sdk, auto_previous_response_id=True),
    "pydantic-ai, responses": partial(pydantic_ai_loop, "openai"),
    "pydantic-ai, messages": partial(pydantic_ai_loop, "anthropic"),
    "langchain, responses": partial(langchain_loop, "openai", use_responses_api=True),
    "langchain, chained": partial(langchain_loop, "openai", use_previous_response_id=True),
    "langchain, messages": partial(langchain_loop, "anthropic"),
    "litellm": litellm_loop,
}


async def main():
    results, sys.stdout = sys.stdout, sys.stderr
    for name, url, stream in map(json.loads, sys.stdin):
        os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
        asked.clear()
        try:
            answer, thoughts = await LOOPS[name](stream)
            result = {"answer": answer.model_dump(), "thoughts": thoughts, "asked": asked}
        except Exception:
            result = {"error": traceback.format_exc()}
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
