// The list of the models and adapters that the key may use. It shows only where there is a choice.

import { $ } from "./dom.js";

let shown = "";

/** The name for a request's `model`. It is empty until the server has listed some. */
export const chosenModel = () => $("picker").value;

/** Offers these cards of `/v1/models`, and keeps the choice if it is among them. */
export function offerModels(cards) {
  const choices = cards.map(({ id, parent }) => [parent ? `${id} (adapter of ${parent})` : id, id]);
  if (shown === JSON.stringify(choices)) return; // New options would close a list that is open.
  shown = JSON.stringify(choices);
  const chosen = chosenModel();
  $("picker").replaceChildren(...choices.map(([text, id]) => new Option(text, id, false, id === chosen)));
  $("picker-label").hidden = choices.length < 2;
}
