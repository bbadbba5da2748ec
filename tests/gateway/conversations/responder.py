"""A client of stored responses."""

from tests.support.sse import read_events

TOOLS = [{"type": "function", "name": "find", "parameters": {"type": "object"}}]


def long_history(letters):
    """With `truncation: "auto"` it fits any context."""
    texts = [("user", "x" * letters), ("assistant", "up"), ("user", "down")]
    return [{"role": role, "content": text} for role, text in texts]


class Responder:
    def __init__(self, gateway, key="none", base=""):
        self.http = gateway.http
        self.base = base
        self.headers = {"authorization": f"Bearer {key}"}
        self.turns = []
        """The `x-conversation-turn` of each response that it got."""

    def post(self, given, previous=None, path="/v1/responses", **more):
        body = {"input": given, "previous_response_id": previous and previous["id"], **more}
        return self.http.post(self.base + path, json=body, headers=self.headers)

    def say(self, given, previous=None, **more):
        """The response, or that of a stream's last event."""
        reply = self.post(given, previous, **more)
        assert reply.status_code == 200, reply.text
        self.turns.append(reply.headers.get("x-conversation-turn"))
        if not more.get("stream"):
            return reply.json()
        *_, last = (e["data"] for e in read_events(reply) if isinstance(e.get("data"), dict))
        assert last["type"] == "response.completed", last
        return last["response"]

    def chain(self, *texts, **more):
        responses = [None]
        for text in texts:
            responses.append(self.say(text, responses[-1], **more))
        return responses[1:]

    def request(self, method, response, below="", **query):
        path = f"{self.base}/v1/responses/{response['id']}{below}"
        return self.http.request(method, path, params=query, headers=self.headers)

    def has(self, response):
        return {200: True, 404: False}[self.request("GET", response).status_code]

    def export(self, response):
        return self.http.get(f"/conversations/{response['id']}", headers=self.headers)

    def branches(self, response):
        return self.export(response).json()["branches"]

    def shape(self, response):
        """How many turns each branch has."""
        return sorted(len(branch["turns"]) for branch in self.branches(response))
