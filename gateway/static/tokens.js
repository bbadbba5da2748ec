// The reply's tokens as chips, with a frame around those that share a character.

import { $, element } from "./dom.js";

const hex = (bytes) => bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
const SIGNS = { " ": "·", "\n": "↵", "\t": "⇥" };
const visible = (text) =>
  text.replace(/[\0- ]/g, (letter) => SIGNS[letter] ?? String.fromCharCode(0x2400 + letter.charCodeAt(0)));
const continuesCharacter = (bytes) => bytes[0] >> 6 === 0b10;

/** The text of a token's bytes, or the bytes themselves if they are not whole characters. */
function spelling(bytes) {
  try {
    return visible(new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(new Uint8Array(bytes)));
  } catch {
    return hex(bytes);
  }
}

function endsInsideCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(new Uint8Array(bytes), { stream: true });
  return decoder.decode() !== "";
}

function makeChip({ id, bytes, logprob }, text) {
  const chip = element("button", "chip");
  const facts = [];
  if (bytes || text) chip.append(element("b", "", bytes ? spelling(bytes) : visible(text)));
  if (id !== undefined) {
    chip.append(element("span", "id", id));
    facts.push(`id ${id}`);
  }
  if (bytes) facts.push(`bytes ${hex(bytes) || "none"}`);
  if (logprob !== undefined) {
    const percent = Math.exp(logprob) * 100;
    chip.append(element("span", "", `${percent.toFixed(0)}%`));
    chip.style.setProperty("--probability", `${percent}%`);
    facts.push(`probability ${percent.toFixed(2)}%`);
  }
  chip.title = facts.join(", ");
  chip.tabIndex = $("chips").querySelector(".chip") ? -1 : 0;
  return chip;
}

function hint(fields) {
  if (fields.includes("bytes")) return "A frame joins the ids of one character. Choose a token to see its bytes.";
  if (fields.every((field) => field === "text")) return "Tick ids, bytes or logprobs to see the tokens.";
  const labels = fields.includes("text") ? "Each token shows the text that arrived with it. " : "";
  return `${labels}Tick bytes to see spellings, and which ids share a character.`;
}

/** The chips of one reply. Making one clears those of the last. */
export class Chips {
  #group = null;
  #bytes = [];

  constructor(fields) {
    $("chips").replaceChildren();
    $("detail").textContent = hint(fields);
  }

  /**
   * `text` is what arrived with this token alone. Only bytes can show where a character ends:
   * a token may bring no text because it is special, or bring some and still open a character.
   */
  add(token, text) {
    const bytes = token.bytes ?? [];
    if (!(endsInsideCharacter(this.#bytes) && continuesCharacter(bytes))) {
      this.#group = $("chips").appendChild(element("span", "group"));
      this.#bytes = [];
    }
    this.#group.append(makeChip(token, text));
    this.#bytes.push(...bytes);
    if (this.#group.children.length > 1) {
      this.#group.classList.add("joined");
      const whole = new TextDecoder().decode(new Uint8Array(this.#bytes), { stream: true });
      this.#group.dataset.text = whole + (endsInsideCharacter(this.#bytes) ? "…" : "");
    }
  }
}

for (const type of ["focusin", "pointerover"]) {
  $("chips").addEventListener(type, ({ target }) => {
    const chip = target.closest(".chip");
    if (chip) $("detail").textContent = chip.title;
  });
}

// Tab stops at one chip only: the one that last had the focus.
$("chips").addEventListener("focusin", ({ target }) => {
  $("chips").querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
});

$("chips").addEventListener("keydown", (event) => {
  const chips = [...$("chips").querySelectorAll(".chip")];
  const at = chips.indexOf(event.target);
  const next = chips[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: chips.length - 1 }[event.key]];
  if (!next || event.altKey || event.metaKey) return;
  event.preventDefault();
  next.focus();
});
