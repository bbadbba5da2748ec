"""OpenAI's `POST /v1/responses`. `protocol.py` names the parts, and is the place to start."""
