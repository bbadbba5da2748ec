// Helpers for the playground's page. All that a model or a user writes enters it as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Sets a text only if it differs, so a selection stays and a screen reader says it once. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Runs `change`, and keeps `box` scrolled to its end unless the reader has scrolled back. */
export function keepingAtEnd(box, change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
