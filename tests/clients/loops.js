// As loops.py, for the clients on npm.
import { createInterface } from "node:readline";

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenResponses } from "@ai-sdk/open-responses";
import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { betaZodOutputFormat, betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import { Output, generateText, isStepCount, streamText, tool } from "ai";
import { z } from "zod";

const MODEL = "toy";
const INSTRUCTIONS = "Be brief.";
const QUESTION = "Weather in Paris?";
const Forecast = z.object({ city: z.string(), sky: z.string() });
const weather = { description: "Get the weather in a city.", inputSchema: z.object({ city: z.string() }) };
let asked;

function getWeather({ city }) {
  asked.push(city);
  return "sunny, 21 °C";
}

async function aiSdk(provider, stream) {
  const result = await (stream ? streamText : generateText)({
    model: provider(MODEL),
    instructions: INSTRUCTIONS,
    prompt: QUESTION,
    tools: { get_weather: tool({ ...weather, execute: getWeather }) },
    output: Output.object({ schema: Forecast }),
    stopWhen: isStepCount(3),
  });
  const thoughts = (await result.steps).map((step) => step.reasoningText).filter(Boolean);
  return { answer: await result.output, thoughts };
}

async function anthropicRunner(baseURL, stream) {
  const runner = new Anthropic({ baseURL }).beta.messages.toolRunner({
    model: MODEL,
    max_tokens: 1024,
    system: INSTRUCTIONS,
    messages: [{ role: "user", content: QUESTION }],
    tools: [betaZodTool({ name: "get_weather", ...weather, run: getWeather })],
    output_config: { format: betaZodOutputFormat(Forecast) },
    stream,
  });
  const blocks = [];
  for await (const turn of runner) blocks.push(...(stream ? await turn.finalMessage() : turn).content);
  const thoughts = blocks.filter((block) => block.type === "thinking").map((block) => block.thinking);
  return { answer: Forecast.parse(JSON.parse(blocks.at(-1).text)), thoughts };
}

const apiKey = process.env.OPENAI_API_KEY;
const LOOPS = {
  "@ai-sdk/openai": (url, stream) => aiSdk(createOpenAI({ baseURL: `${url}/v1` }), stream),
  "@ai-sdk/anthropic": (url, stream) => aiSdk(createAnthropic({ baseURL: `${url}/v1` }), stream),
  "@ai-sdk/open-responses": (url, stream) =>
    aiSdk(createOpenResponses({ name: "tokenwire", url: `${url}/v1/responses`, apiKey }), stream),
  "@anthropic-ai/sdk, tool runner": anthropicRunner,
};

console.log = console.info = console.error;
for await (const line of createInterface({ input: process.stdin })) {
  const [name, url, stream] = JSON.parse(line);
  asked = [];
  const result = await LOOPS[name](url, stream).then(
    (ending) => ({ ...ending, asked }),
    (error) => ({ error: `${error.stack}\n${error.responseBody ?? ""}` }),
  );
  process.stdout.write(`${JSON.stringify(result)}\n`);
}
