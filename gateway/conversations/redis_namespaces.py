"""The namespaces of a Redis or Valkey, and the search for one that an earlier release left."""

from __future__ import annotations

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from hashlib import sha256
from time import monotonic

from gateway.conversations.namespaces import Namespaces, StoredModel, are_from, vocabulary_digest
from gateway.conversations.redis_link import PREFIX, RedisLink
from gateway.conversations.reply_fields import MODEL, RECORD
from gateway.conversations.stores import StoreDownError
from gateway.errors import UnavailableError
from gateway.threads import run_in_thread

log = logging.getLogger(__name__)

_KEY = f"{PREFIX}namespaces"
"""A hash from each namespace to its model: a vocabulary's digest, a space and a served name."""
_OUTLASTS_SECONDS = 7 * 86400
_CHECK_SECONDS = 10
_RECORDS_LOOKED_AT = 32
_CONVERSATION = re.compile(
    r"(?:[0-9a-f]{64})?:(((?:.*/)?[^/:]*(?:(?<=[T_ ]\d\d):\d\d:\d\d[^/:]*)?):[^/]+)", re.DOTALL
)
"""An owner, a path and an id. The last two may have colons, but no id has a slash.

So the path ends at the first colon after its last slash, but for those in a time of day.
"""
# Gives the model's namespace. If it has none, that is the first of the candidates that is free.
# The operator's choice comes before all, unless it holds the ids of another vocabulary.
_CLAIM = """
local model, seconds, chosen = ARGV[1], ARGV[2], ARGV[3]
redis.call("EXPIRE", KEYS[1], seconds)  -- After a first write, even a full Redis goes on.
local function claim(namespace)
  redis.call("HSET", KEYS[1], namespace, model)
  redis.call("EXPIRE", KEYS[1], seconds)
  return namespace
end
local own
local all = redis.call("HGETALL", KEYS[1])
for place = 1, #all, 2 do
  if all[place + 1] == model then own = all[place] end
end
if chosen ~= "" and chosen ~= own then
  local holder = redis.call("HGET", KEYS[1], chosen) or model
  if string.match(holder, "^%S+") == string.match(model, "^%S+") then
    if own then redis.call("HSET", KEYS[1], own, string.match(model, "^%S+")) end
    return claim(chosen)
  end
end
if own then return own end
for place = 4, #ARGV do
  if redis.call("HEXISTS", KEYS[1], ARGV[place]) == 0 then return claim(ARGV[place]) end
end
return ""
"""


class RedisNamespaces(Namespaces):
    """`Namespaces` on which all replicas of one Redis agree."""

    def __init__(self, link: RedisLink, lifetime: int) -> None:
        super().__init__()
        self._link = link
        self._script = link.redis.register_script(_CLAIM)
        self._seconds = lifetime + _OUTLASTS_SECONDS
        self._identities: dict[tuple[str, int], str] = {}
        self._asking: dict[tuple[str, int], tuple[float, asyncio.Task[None]]] = {}

    async def of(self, model: StoredModel) -> str:
        """Only the first use waits. Later checks keep the claim alive, or make a lost one anew."""
        key = model.key
        is_known = key in self._known
        if not is_known and self._link.is_hung:
            raise StoreDownError
        since, task = self._asking.get(key, (0.0, None))
        if task is None or (task.done() and (not is_known or monotonic() > since + _CHECK_SECONDS)):
            task = asyncio.create_task(self._ask(model))
            # Its callers may all have left, and asyncio would log that nobody saw its error.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._asking[key] = monotonic(), task
        if not is_known:
            await asyncio.shield(task)
        return self._known[key]

    async def close(self) -> None:
        tasks = [task for _, task in self._asking.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, model: StoredModel) -> None:
        name, key, claim = model.name, model.key, partial(self._claim, model)
        if key not in self._identities:
            digest = await run_in_thread(partial(vocabulary_digest, model.tokenizer))
            self._identities[key] = f"{digest} {name}"
        unique = sha256(self._identities[key].encode()).hexdigest()[:32]
        if key in self._known:
            with suppress(UnavailableError):
                self._known[key] = await claim(self._known[key], unique) or unique
            return
        found = await claim() or await claim(*await self._free(model), unique)
        self._known[key] = found or unique
        if (chosen := model.chosen_namespace) and chosen != found:
            log.error("--conversation-namespace %r belongs to another tokenizer.", chosen)
        log.info("The conversations of %s are kept under the namespace %r.", name, found)

    async def _claim(self, model: StoredModel, *candidates: str) -> str:
        chosen = model.chosen_namespace or ""
        arguments = [self._identities[model.key], self._seconds, chosen, *candidates]
        with self._link.calling():
            return str((await self._script([_KEY], arguments)).decode())

    async def _free(self, model: StoredModel) -> list[str]:
        """The namespaces that a model which has none may take, best first."""
        with self._link.calling():
            taken = {name.decode() for name in await self._link.redis.hkeys(_KEY)}
        records = await self._survey(model.path, taken)

        async def fits(path: str) -> bool:
            is_own = path == model.path
            check = partial(are_from, records[path], model.tokenizer, is_likely=is_own)
            return await run_in_thread(check)

        own = [model.path]
        if model.path in records:
            if await fits(model.path):
                return own
            own = []
        if model.name == model.path:  # Under another path it had another name.
            return own
        former = [path for path in records if path != model.path and await fits(path)]
        if model.name in former:  # It was served from a hub, and has kept that name.
            return [model.name, *own]
        if len(former) > 1:
            log.warning(
                "An earlier release stored conversations with this tokenizer under each of %r. "
                "If one of them is this model's, name it with --conversation-namespace.",
                former,
            )
            return own
        return former + own

    async def _survey(self, own_path: str, taken: Collection[str]) -> dict[str, list[bytes]]:
        """Some records from each namespace that no model has claimed."""
        records = defaultdict[str, list[bytes]](list)

        def is_wanted(path: str) -> bool:
            return path not in taken and len(records.get(path, ())) < _RECORDS_LOOKED_AT

        redis = self._link.redis
        async for names in self._link.scan("*"):
            replies = [PREFIX + name for name in names if name.startswith("reply:")]
            with self._link.calling():
                for found in filter(None, map(_CONVERSATION.fullmatch, names)):
                    path = own_path if found[1].startswith(f"{own_path}:") else found[2]
                    if is_wanted(path) and (record := await redis.lindex(PREFIX + found[0], 0)):
                        records[path].append(record)
                asking = redis.pipeline(transaction=False)
                for key in replies:
                    asking.hget(key, MODEL)
                for key, stored in zip(replies, await asking.execute(), strict=True):
                    path = stored.decode() if stored else ""
                    if path and is_wanted(path) and (record := await redis.hget(key, RECORD)):
                        records[path].append(record)
        return dict(records)
