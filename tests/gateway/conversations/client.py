"""A client of one conversation."""

import secrets

from schemas.conversations import Conversation

END = 3


def user(text):
    return {"role": "user", "content": text}


def without_ids(export):
    """Its branches, but for what is unique to each request."""
    branches = export.json()["branches"]
    for turn in (turn for branch in branches for turn in branch["turns"]):
        del turn["id"], turn["parent"], turn["response_id"]
    return branches


class Client:
    def __init__(self, gateway, name=None, key="none"):
        self.gateway = gateway
        self.path = f"/conversations/{name or secrets.token_hex()}"
        self.headers = {"authorization": f"Bearer {key}"}

    def post(self, *texts, **options):
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
        body = {"messages": messages} | options
        return self.gateway.http.post(
            f"{self.path}/v1/chat/completions", json=body, headers=self.headers
        )

    def say(self, *texts, **options):
        response = self.post(*texts, **options)
        assert response.status_code == 200, response.text
        return response.headers["x-conversation-turn"]

    def grow(self, messages, outcome=None, **options):
        """The messages and their reply."""
        response = self.post(messages=messages, **options)
        assert response.status_code == 200, response.text
        assert outcome in (None, response.headers["x-conversation-turn"])
        return [*messages, response.json()["choices"][0]["message"]]

    def request(self, method):
        return self.gateway.http.request(method, self.path, headers=self.headers)

    def shape(self):
        """How many turns each branch has."""
        return sorted(len(b.turns) for b in Conversation(**self.request("GET").json()).branches)
