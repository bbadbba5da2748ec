// Calls to the gateway. Every failure becomes an error whose message a user can act on.

/** A failure that passes once the server is up or the key is right, whatever the request was. */
export class AccessError extends Error {}

/** The API key is missing or wrong. */
export class KeyError extends AccessError {}

const NOT_READY = ["loading", "no_engine", "draining"];

async function call(path, key, options) {
  if (/[^ -~]/.test(key)) throw new KeyError("The API key has a character that is not ASCII.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new AccessError(`The server at ${location.host} cannot be reached. Is it running?`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused this API key." : "This server needs an API key.");
  }
  const { error } = await response.json().catch(() => ({}));
  if (!error?.message) throw new AccessError(`The server, or a proxy before it, answered ${response.status}.`);
  throw NOT_READY.includes(error.code) ? new AccessError(error.message) : new Error(error.message);
}

/** The cards of the models and adapters that the key may use, if the server can generate now. */
export async function readyModels(key, signal) {
  await call("health", "", { signal }); // First, because the server neither logs nor counts it.
  const response = await call("v1/models", key, { signal });
  const { data } = await response.json();
  if (!data.length) throw new AccessError("No model that this key may use is being served.");
  return data;
}

/** One event of either route as `{text, reasoning, tokens, finishReason}`. */
function toUpdate(event) {
  const choice = event.choices?.[0] ?? event;
  const logprobs = choice.logprobs?.content?.map((entry) => entry.logprob) ?? choice.logprobs;
  const tokens = (choice.token_ids ?? choice.bytes ?? logprobs ?? []).map((_, i) => ({
    id: choice.token_ids?.[i],
    bytes: choice.bytes?.[i],
    logprob: logprobs?.[i],
  }));
  const text = choice.text ?? choice.delta?.content ?? "";
  return { text, reasoning: choice.delta?.reasoning ?? "", tokens, finishReason: choice.finish_reason };
}

/**
 * Sends a request, and calls `onUpdates` with each list of updates that arrived together.
 * Returns the server's count of the tokens that it generated.
 */
export async function generate({ url, body }, key, signal, onUpdates) {
  const response = await call(url, key, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  let usage;
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done && usage) return usage.completion_tokens;
    if (done || signal.aborted) throw new Error("The connection to the server was lost before the reply ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    const events = lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
    const isUpdate = (event) => !(event.error || event.usage || event.choices?.[0].delta.role);
    const updates = events.filter(isUpdate).map(toUpdate);
    if (updates.length) onUpdates(updates);
    const failure = events.find((event) => event.error);
    if (failure) throw new Error(failure.error.message);
    usage ??= events.find((event) => event.usage)?.usage;
  }
}
