// Uses the gateway at argv[2] through the npm SDK, and prints what it got.
import OpenAI from "openai";

const sdk = new OpenAI({ baseURL: process.argv[2], apiKey: "none", maxRetries: 0 });
const parameters = { type: "object", properties: { a: { type: "integer" } } };
const tools = [{ type: "function", function: { name: "add", parameters, strict: true } }];
const messages = [{ role: "user", content: "Hello" }];
const ask = { model: "toy", messages, tools };

const streamed = await sdk.chat.completions.stream({ ...ask, n: 2 }).finalChatCompletion();
const { message } = streamed.choices[1];
messages.push(message, { role: "tool", tool_call_id: message.tool_calls[0].id, content: "1" });
const parsed = await sdk.chat.completions.parse(ask);

let error = null;
try {
  for await (const _ of await sdk.completions.create({ model: "toy", prompt: [9], stream: true }));
} catch (caught) {
  error = caught.code;
}

const summary = ({ message }) => [message.content, message.tool_calls.map((c) => c.function.parsed_arguments)];
console.log(JSON.stringify({ choices: [...streamed.choices, ...parsed.choices].map(summary), error }));
