"""A tool for chats to offer."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Find a place",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            },
        },
    }
]
