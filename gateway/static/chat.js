// The chat so far: what the page shows of it, and what the next request carries.

import { $, element, keepingAtEnd } from "./dom.js";

let turns = [];

function item(role, text) {
  const made = Object.assign(element("li", "", text), { dir: "auto" });
  made.dataset.role = role;
  return made;
}

/** A message and its reply. Making one adds it to the chat. */
export class Turn {
  reply = "";
  #items;

  constructor(message) {
    this.message = message;
    this.#items = { user: item("user", message), assistant: item("assistant", "") };
    turns.push(this);
    $("messages").append(this.#items.user, this.#items.assistant);
  }

  setReply(text) {
    this.reply = text;
    keepingAtEnd($("messages"), () => (this.#items.assistant.textContent = text));
  }

  /** `cause` says why the reply was cut short, if it was. */
  end(cause) {
    const notes = [cause, !this.reply.trim() && "no text, so this turn is not sent again"].filter(Boolean);
    if (!notes.length) return;
    keepingAtEnd($("messages"), () => (this.#items.assistant.dataset.note = notes.join("; ")));
  }

  remove() {
    turns = turns.filter((turn) => turn !== this);
    for (const shown of Object.values(this.#items)) shown.remove();
  }
}

export const hasTurns = () => turns.length > 0;

export function clearChat() {
  turns = [];
  $("messages").replaceChildren();
}

/** The messages of the next request. A turn with no reply goes whole, so roles still alternate. */
export function messagesWith(message) {
  const earlier = turns
    .filter((turn) => turn.reply.trim())
    .flatMap((turn) => [
      { role: "user", content: turn.message },
      { role: "assistant", content: turn.reply },
    ]);
  return [...earlier, { role: "user", content: message }];
}
