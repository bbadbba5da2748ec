// Everything from the model or the user enters the page as text, never as HTML.

const $ = (id) => document.getElementById(id);
const form = $("form");
const mode = () => form.elements.mode.value;
const drafts = { text: $("prompt").value, ids: "504, 3575, 282, 4649, 314", chat: "Say hello in Korean." };
const labels = { text: "Prompt", ids: "Token ids, with commas or spaces", chat: "Your message" };
let shownMode = "text";
let messages = [];
let running = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// The request

function parseIds(text) {
  const words = text.replace(/[[\],]/g, " ").split(/\s+/).filter(Boolean);
  const wrong = words.find((word) => !/^\d+$/.test(word));
  if (wrong) throw new Error(`“${wrong}” is not a token id.`);
  return words.map(Number);
}

function buildRequest() {
  const text = $("prompt").value;
  const body =
    mode() === "chat"
      ? { messages: [...messages, { role: "user", content: text }], stream: true }
      : { prompt: mode() === "ids" ? parseIds(text) : text };
  body.fields = new FormData(form).getAll("fields");
  if (!body.fields.length) throw new Error("Choose at least one thing to stream back.");
  if ($("max-tokens").value) body.max_tokens = $("max-tokens").valueAsNumber;
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  return { url: new URL(body.messages ? "v1/chat/completions" : "v1/generate", location), body };
}

const keyHeader = () => ($("key").value ? { authorization: `Bearer ${$("key").value.trim()}` } : {});
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function showCurl() {
  try {
    const { url, body } = buildRequest();
    const key = $("key").value ? ` \\\n  -H "Authorization: Bearer $API_KEY"` : "";
    $("curl").textContent = `curl -N ${shellQuoted(url.href)}${key} \\\n  -d ${shellQuoted(JSON.stringify(body))}`;
  } catch (error) {
    $("curl").textContent = error.message;
  }
}

// The stream

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  }
}

/** A chat chunk in the shape of a native event. */
function asNative(event) {
  const choice = event.choices?.[0];
  if (!choice) return event;
  const logprobs = choice.logprobs?.content.map((entry) => entry.logprob);
  return { ...choice, text: choice.delta.content, reasoning: choice.delta.reasoning, logprobs };
}

// The chips

const hex = (bytes) => bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");

function wholeText(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(new Uint8Array(bytes));
  } catch {
    return null;
  }
}

function endsInsideCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(new Uint8Array(bytes), { stream: true });
  return decoder.decode() !== "";
}

class Chips {
  group = null;

  /** `token` has whichever of id, bytes, logprob and text were asked for. */
  add(token) {
    if (!this.group) {
      this.group = $("chips").appendChild(element("span", "group"));
      this.bytes = [];
    }
    this.group.append(this.chip(token));
    this.bytes.push(...(token.bytes ?? []));
    const isOpen = token.bytes ? endsInsideCharacter(this.bytes) : token.text === "";
    if (isOpen || this.group.children.length > 1) {
      this.group.classList.add("joined");
      const text = token.bytes ? new TextDecoder().decode(new Uint8Array(this.bytes)) : token.text;
      this.group.dataset.text = isOpen ? "…" : text;
    }
    if (!isOpen) this.group = null;
  }

  chip({ id, bytes, logprob, text }) {
    const chip = element("button", "chip");
    const spelling = bytes ? wholeText(bytes) : text;
    const probability = logprob === undefined ? null : Math.exp(logprob);
    const percent = (digits) => `${(probability * 100).toFixed(digits)}%`;
    if (bytes || text) chip.append(element("b", "", spelling === null ? hex(bytes) : visible(spelling)));
    if (id !== undefined) chip.append(element("span", "id", id));
    if (probability !== null) chip.append(element("span", "", percent(0)));
    chip.style.setProperty("--p", probability ?? 0);
    const facts = [id !== undefined && `id ${id}`, bytes && `bytes ${hex(bytes)}`];
    chip.title = [...facts, probability !== null && `probability ${percent(2)}`].filter(Boolean).join(", ");
    chip.tabIndex = $("chips").querySelector(".chip") ? -1 : 0;
    return chip;
  }
}

for (const type of ["focusin", "pointerover"]) {
  $("chips").addEventListener(type, ({ target }) => {
    $("detail").textContent = target.closest(".chip")?.title ?? $("detail").textContent;
  });
}

$("chips").addEventListener("keydown", (event) => {
  const chips = [...$("chips").querySelectorAll(".chip")];
  const at = chips.indexOf(event.target);
  const next = chips[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: chips.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  event.target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
});

// One run

async function generate({ url, body }, signal) {
  const started = performance.now();
  const response = await fetch(url, { method: "POST", headers: keyHeader(), body: JSON.stringify(body), signal });
  if (!response.ok) {
    const reply = await response.json().catch(() => ({}));
    throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
  }
  const chips = new Chips();
  let first = null;
  let count = 0;
  let reason = null;
  for await (const data of events(response)) {
    if (data.error) throw new Error(data.error.message);
    if (data.usage || data.choices?.[0]?.delta.role) {
      if (data.usage) $("count").textContent = data.usage.completion_tokens;
      continue;
    }
    const event = asNative(data);
    $("text").append(event.text ?? "");
    if (event.reasoning) $("reasoning").append(event.reasoning);
    const tokens = event.token_ids ?? event.bytes ?? event.logprobs ?? [];
    tokens.forEach((_, i) => {
      const text = tokens.length === 1 && body.fields.includes("text") ? event.text : undefined;
      chips.add({ id: event.token_ids?.[i], bytes: event.bytes?.[i], logprob: event.logprobs?.[i], text });
    });
    const now = performance.now();
    first ??= now;
    count += tokens.length || 1;
    $("first").textContent = `${Math.round(first - started)} ms`;
    $("count").textContent = count;
    if (now - first > 1) $("rate").textContent = (((count - 1) * 1000) / (now - first)).toFixed(1);
    reason = event.finish_reason ?? reason;
  }
  if (!reason) throw new Error("The stream ended early.");
  return reason;
}

function showMessages() {
  const items = messages.map(({ role, content }) => {
    const item = element("li", "", content);
    item.dataset.role = role;
    return item;
  });
  $("messages").replaceChildren(...items);
  $("history").hidden = mode() !== "chat" || !messages.length;
  showCurl();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  for (const id of ["text", "reasoning", "chips"]) $(id).replaceChildren();
  for (const id of ["first", "rate", "count"]) $(id).textContent = "–";
  $("error").hidden = true;
  $("stop").disabled = false;
  $("status").textContent = "streaming";
  $("status").scrollIntoView({ block: "nearest" });
  try {
    const request = buildRequest();
    const reason = await generate(request, running.signal);
    $("status").textContent = `ended: ${reason}`;
    if (request.body.messages) {
      messages = [...request.body.messages, { role: "assistant", content: $("text").textContent }];
      if (mode() === "chat") $("prompt").value = "";
      showMessages();
    }
  } catch (error) {
    $("status").textContent = running.signal.aborted ? "stopped" : "failed";
    $("error").textContent = error.message;
    $("error").hidden = running.signal.aborted;
  } finally {
    running = null;
    $("stop").disabled = true;
  }
});

form.addEventListener("input", () => {
  if (mode() !== shownMode) {
    drafts[shownMode] = $("prompt").value;
    shownMode = mode();
    $("prompt").value = drafts[shownMode];
    $("prompt-label").textContent = labels[shownMode];
  }
  showMessages();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  messages = [];
  showMessages();
});

async function showModel() {
  const response = await fetch("v1/models", { headers: keyHeader() });
  const reply = await response.json();
  $("model").textContent = response.status === 401 ? "This server needs an API key." : (reply.data?.[0].id ?? reply.error.message);
}

$("key").addEventListener("change", showModel);
showCurl();
showModel();
