"""The baseline for `--upstream`: a relay as one would first write it, on httpx and FastAPI."""

import json
import sys

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

app = FastAPI()
client = httpx.AsyncClient(limits=httpx.Limits(max_connections=None), timeout=None, trust_env=False)


@app.post("/v1/completions")
async def relay(request: Request):
    body = await request.json()

    async def events():
        async with client.stream("POST", f"{sys.argv[1]}/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    yield f"data: {json.dumps(json.loads(line[6:]))}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=False)
