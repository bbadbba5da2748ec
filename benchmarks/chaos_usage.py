"""Three teams for `chaos`, and a check that their bills equal what their clients received."""

import json
from collections import Counter

from harness.servers import eventually

TEAMS = ("research", "support", "search")
"""Each has its name as its key."""
TEAMS_FILE = "".join(f'[{name}]\nkeys = ["{name}"]\ntokens_per_minute = 1e9\n' for name in TEAMS)
KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Receipts:
    """Sums the replies that clients got. Output is the ids themselves, and not `usage`'s word."""

    def __init__(self):
        self.tokens = Counter()
        self.requests = 0

    def add(self, team, reply):
        *events, last = reply.events
        details = last["usage"].get("prompt_tokens_details", {})
        self.tokens[team, "prompt_tokens"] += last["usage"]["prompt_tokens"]
        self.tokens[team, "cached_tokens"] += details.get("cached_tokens", 0)
        self.tokens[team, "completion_tokens"] += sum(len(event["token_ids"]) for event in events)
        self.requests += 1

    def compare(self, gateway):
        """Rows of a team, a kind of token, and its sum for clients, the counters and the log."""

        def lines():
            found = [line for line in gateway.log.splitlines() if line.startswith('{"time"')]
            return len(found) >= self.requests and list(map(json.loads, found))

        logged = eventually(lines)
        return [
            [
                team,
                kind,
                self.tokens[team, kind],
                round(gateway.metric(f"tokenwire_{kind}_total", team=team)),
                sum(line.get(kind, 0) for line in logged if line.get("team") == team),
            ]
            for team in TEAMS
            for kind in KINDS
        ]
