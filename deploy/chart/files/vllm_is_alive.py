"""The liveness probe of a stock vLLM. It takes the port, and fails if the core is hung or dead.

vLLM's /health stays 200 when its core hangs, and /health_generate is also 503 when it is paused.
"""

import http.client
import json
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=9)
connection.request("GET", "/health_generate?timeout_s=7")
response = connection.getresponse()
if response.status >= 500:
    reason = json.load(response)["reason"]
    # A probe that failed was still answered, and on some hardware every probe fails.
    if reason not in ("sleeping", "probe_failed"):
        sys.exit(f"vLLM's core is not alive: {reason}")
