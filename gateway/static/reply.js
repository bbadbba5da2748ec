// The panel that shows one reply: its figures, its text and its tokens.

import { $, keepingAtEnd } from "./dom.js";
import { Chips } from "./tokens.js";

/** One reply as it arrives. Making one clears the panel. */
export class Reply {
  text = "";
  finishReason = null;
  #sentAt = performance.now();
  #firstAt = null;
  #lastAt = null;
  #count = 0;
  #firstCount = 0;
  #chips;

  constructor(fields) {
    this.#chips = new Chips(fields);
    $("output").dataset.empty = fields.includes("text") ? "" : "Tick text to see the reply as text.";
    for (const id of ["text", "reasoning"]) $(id).replaceChildren();
    for (const id of ["first", "rate", "count"]) $(id).textContent = "–";
  }

  /** Adds updates that arrived together. */
  add(updates) {
    this.#lastAt = performance.now();
    keepingAtEnd($("output"), () => {
      for (const { text, reasoning, tokens, finishReason } of updates) {
        this.text += text;
        this.finishReason ??= finishReason;
        this.#count += tokens.length;
        if (text) $("text").append(text);
        if (reasoning) $("reasoning").append(reasoning);
        for (const token of tokens) this.#chips.add(token, tokens.length === 1 ? reasoning + text : "");
      }
    });
    if (this.#firstAt === null) {
      this.#firstAt = this.#lastAt;
      this.#firstCount = this.#count;
      $("first").textContent = `${Math.round(this.#firstAt - this.#sentAt)} ms`;
    }
    // Text alone does not say how many tokens made it, so its figures wait for the server's count.
    if (this.#count) this.showCount(this.#count);
  }

  /** The rate is of the tokens after those that came first. With text alone, that is taken as one. */
  showCount(count) {
    $("count").textContent = count;
    const later = count - (this.#firstCount || 1);
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    if (later > 0 && seconds > 0) $("rate").textContent = (later / seconds).toFixed(1);
  }
}
