// Reads the form as a request.

import { messagesWith } from "./chat.js";
import { $ } from "./dom.js";
import { chosenModel } from "./model-picker.js";

export const chosenMode = () => $("form").elements.mode.value;
export const chosenFields = () => new FormData($("form")).getAll("fields");
export const apiKey = () => $("key").value.trim();

function parseIds(text) {
  const words = text.split(/[[\],\s]+/).filter(Boolean);
  const wrong = words.find((word) => !/^\d{1,10}$/.test(word));
  if (wrong) throw new Error(`“${wrong.slice(0, 40)}” is not a token id.`);
  if (!words.length) throw new Error("Give at least one token id.");
  return words.map(Number);
}

/** `{mode, url, body}`. Throws if the form does not make a request. */
export function buildRequest() {
  const mode = chosenMode();
  const text = $("prompt").value;
  if (!text) throw new Error(mode === "chat" ? "Type a message." : "Type a prompt.");
  const input =
    mode === "chat"
      ? { messages: messagesWith(text), stream: true, stream_options: { include_usage: true } }
      : { prompt: mode === "ids" ? parseIds(text) : text };
  const body = { model: chosenModel() || undefined, ...input, fields: chosenFields() };
  if (!body.fields.length) throw new Error("Choose at least one thing to stream back.");
  if ($("max-tokens").value) body.max_tokens = $("max-tokens").valueAsNumber;
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  return { mode, url: new URL(mode === "chat" ? "v1/chat/completions" : "v1/generate", location), body };
}
