"""Runs the gateway with a fixture's records in its memory store: `preloaded FIXTURE serve ...`."""

import base64
import json
import runpy
import sys
from pathlib import Path

from gateway.conversations.memory_store import MemoryStore


async def fill(store, lists):
    for key, records in lists.items():
        name = key.removeprefix("tokenwire:conversation:")
        for record in records:
            await store.force(name, base64.b64decode(record))


if __name__ == "__main__":
    lists = json.loads(Path(sys.argv.pop(1)).read_text())["lists"]
    read = MemoryStore.read

    async def fill_and_read(store, *arguments):
        MemoryStore.read = read
        await fill(store, lists)
        return await read(store, *arguments)

    MemoryStore.read = fill_and_read
    runpy.run_module("gateway", run_name="__main__")
