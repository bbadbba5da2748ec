// The playground's controls: what sending, stopping and editing do to the other parts.

import { AccessError, generate } from "./api.js";
import { clearChat, hasTurns, Turn } from "./chat.js";
import { showCurl } from "./curl.js";
import { $ } from "./dom.js";
import { chosenModel } from "./model-picker.js";
import { Reply } from "./reply.js";
import { apiKey, buildRequest, chosenFields, chosenMode } from "./request.js";
import { checkServer, hasProblem, isChecked, showChosenModel } from "./server-status.js";

const LABELS = { text: "Prompt", ids: "Token ids, with commas or spaces", chat: "Your message" };
const drafts = { text: $("prompt").value, ids: "504, 3575, 282, 4649, 314", chat: "Say hello in Korean." };
let shownMode = "text";
let shownModel = "";
let running = null; // The AbortController of the reply that is arriving.
let lastRequest = null; // The request whose reply the panel shows.
let isEdited = false; // Whether the form has changed since that request.
let shownError = null;

function showForm() {
  shownModel = chosenModel();
  showChosenModel();
  $("history").hidden = shownMode !== "chat" || !hasTurns();
  const awaitsMessage = shownMode === "chat" && lastRequest?.mode === "chat" && !drafts.chat;
  showCurl(running || !isEdited || awaitsMessage ? lastRequest : null);
}

function setChatDraft(text) {
  drafts.chat = text;
  if (shownMode === "chat") $("prompt").value = text;
}

function showNewestTurn() {
  $("messages").scrollTop = $("messages").scrollHeight;
}

function showStatus(status, error = null) {
  shownError = error;
  $("status").textContent = status;
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

/** On a phone the reply is below the form. */
const revealReply = () => $("summary").scrollIntoView({ block: "nearest" });

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("stop")) $("send").focus({ preventScroll: true });
  $("stop").disabled = !running;
  $("send").ariaDisabled = String(Boolean(running)); // `disabled` would drop the keyboard's focus.
}

function watchServer() {
  return checkServer(apiKey(), (isMended) => {
    if (isMended && shownError instanceof AccessError) showStatus("ready");
    if (chosenModel() !== shownModel) showForm();
  });
}

/** Streams a reply into the panel, and in a chat into `turn` too. */
async function receive(request, turn, signal) {
  const reply = new Reply(request.body.fields);
  try {
    const count = await generate(request, apiKey(), signal, (updates) => {
      reply.add(updates);
      turn?.setReply(reply.text);
    });
    reply.showCount(count);
    turn?.end(reply.finishReason === "length" && "cut at the token limit");
    showStatus(`ended: ${reply.finishReason}`);
  } catch (error) {
    if (signal.aborted) {
      turn?.end("stopped");
      showStatus("stopped");
      return;
    }
    if (turn && !turn.reply && !drafts.chat) {
      turn.remove(); // The message goes back in its box, to be sent again.
      setChatDraft(turn.message);
    } else {
      turn?.end("failed");
    }
    showStatus("failed", error);
  }
}

function clearReply() {
  new Reply(chosenFields());
  lastRequest = null;
  showStatus("ready");
}

async function send() {
  try {
    lastRequest = buildRequest();
  } catch (error) {
    clearReply();
    showStatus("not sent", error);
    showForm();
    revealReply();
    return;
  }
  const turn = shownMode === "chat" ? new Turn(drafts.chat) : null;
  if (turn) setChatDraft("");
  isEdited = false;
  setRunning(new AbortController());
  showStatus("streaming");
  showForm();
  showNewestTurn();
  revealReply();
  await receive(lastRequest, turn, running.signal);
  setRunning(null);
  if (turn && !hasTurns() && !shownError) clearReply(); // "New chat" ended it.
  showForm();
  if (shownError) revealReply();
  if (shownError || hasProblem()) watchServer();
}

$("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!isChecked(apiKey())) await watchServer(); // A key that was just typed may have other models.
  if (!running) send();
});

$("form").addEventListener("input", ({ target }) => {
  const isNewMode = chosenMode() !== shownMode;
  if (isNewMode) {
    shownMode = chosenMode();
    $("prompt").value = drafts[shownMode];
    $("prompt-label").textContent = LABELS[shownMode];
  }
  drafts[shownMode] = $("prompt").value;
  isEdited ||= target !== $("key");
  showForm();
  if (isNewMode) showNewestTurn();
});

$("clear").addEventListener("click", () => {
  clearChat();
  if (lastRequest?.mode === "chat") {
    running?.abort();
    clearReply();
  }
  showForm();
  $("prompt").focus(); // The button has just been hidden.
});

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // The key is for an input method, as when typing Korean.
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault(); // Or the button that has the focus is pressed too.
    $("form").requestSubmit();
  }
});
$("stop").addEventListener("click", () => running?.abort());
$("key").addEventListener("change", watchServer);
$("picker").addEventListener("focus", watchServer); // Models and adapters come and go.

clearReply();
showForm();
watchServer();
