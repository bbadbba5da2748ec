// The line in the header that names the model, or says why it cannot be used yet.

import { KeyError, readyModels } from "./api.js";
import { $, setText } from "./dom.js";
import { chosenModel, offerModels } from "./model-picker.js";

const RETRY_MS = 2000;
let latest = new AbortController();
let retry;
let checkedKey = null;

export const hasProblem = () => $("model").classList.contains("bad");

/** Whether a check with this key has ended, so that the picker has what the key may use. */
export const isChecked = (key) => key === checkedKey;

export function showChosenModel() {
  if (!hasProblem()) setText($("model"), chosenModel());
}

/**
 * Updates the line and the picker, and tries again while the server is not ready.
 * Each try ends by calling `onChecked`, with whether it saw a problem end.
 */
export async function checkServer(key, onChecked) {
  latest.abort();
  clearTimeout(retry);
  const { signal } = (latest = new AbortController());
  const hadProblem = hasProblem();
  try {
    offerModels(await readyModels(key, signal));
    $("model").classList.remove("bad");
    showChosenModel();
  } catch (error) {
    if (signal.aborted) return;
    if (!isChecked(key) || error instanceof KeyError) offerModels([]);
    setText($("model"), error.message);
    $("model").classList.add("bad");
    // Only the user can mend a key, and each try with a bad one is a line in the server's log.
    if (!(error instanceof KeyError)) retry = setTimeout(checkServer, RETRY_MS, key, onChecked);
  }
  checkedKey = key;
  onChecked(hadProblem && !hasProblem());
}
