// The box that gives a request as a curl command.

import { $, setText } from "./dom.js";
import { apiKey, buildRequest } from "./request.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function command({ url, body }) {
  const key = apiKey() ? [`-H "Authorization: Bearer $API_KEY"`] : [];
  return [`curl -N ${shellQuoted(url.href)}`, ...key, `-d ${shellQuoted(JSON.stringify(body))}`].join(" \\\n  ");
}

/** Shows the request that was `sent`, or without one, the request that the form would send. */
export function showCurl(sent) {
  setText($("curl-title"), sent ? "The last request, with curl" : "The next request, with curl");
  setText($("copy"), "Copy");
  try {
    setText($("curl"), command(sent ?? buildRequest()));
    $("copy").disabled = false;
  } catch (error) {
    setText($("curl"), error.message);
    $("copy").disabled = true;
  }
}

// Browsers offer `navigator.clipboard` only over HTTPS or on localhost, and a gateway is often neither.
$("copy").addEventListener("click", () => {
  getSelection().selectAllChildren($("curl"));
  setText($("copy"), document.execCommand("copy") ? "Copied" : "Selected");
});
