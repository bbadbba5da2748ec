// The line in the header that names the model, or says why it cannot be used yet.

import { KeyError, readyModel } from "./api.js";
import { $, setText } from "./dom.js";

const RETRY_MS = 2000;
let latest = new AbortController();
let retry;

export const hasProblem = () => $("model").classList.contains("bad");

/** Updates the line, and tries again while the server is not ready. A problem's end calls `onMended`. */
export async function checkServer(key, onMended) {
  latest.abort();
  clearTimeout(retry);
  const { signal } = (latest = new AbortController());
  try {
    setText($("model"), await readyModel(key, signal));
    if (hasProblem()) onMended();
    $("model").classList.remove("bad");
  } catch (error) {
    if (signal.aborted) return;
    setText($("model"), error.message);
    $("model").classList.add("bad");
    // Only the user can mend a key, and each try with a bad one is a line in the server's log.
    if (!(error instanceof KeyError)) retry = setTimeout(checkServer, RETRY_MS, key, onMended);
  }
}
