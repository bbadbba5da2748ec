"""vLLM's control routes for the scripted server, and the state that they change."""

import asyncio
import threading

from aiohttp import web

_TRANSFERS = {
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/shutdown_weight_transfer_engine",
}


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class ScriptedControls:
    """The part of `ScriptedVllm` that a trainer talks to. As in vLLM, it is off by default.

    `dev_mode` turns the routes on, and `takes_adapters` those for LoRA. `calls` has the path and
    the arguments of each POST. `checkpoint` is the path last loaded, and `weights` the version's
    name. `is_cache_stale` is true from a reload until a reset. A reload waits for `reload_delay`,
    which is seconds or a `threading.Event`. It fails on a path in `bad_paths`, as an adapter does.
    `failing` maps a route to the status that it gives.
    """

    def reset_controls(self):
        self.dev_mode = False
        self.takes_adapters = False
        self.calls = []
        self.failing = {}
        self.bad_paths = set()
        self.reload_delay = 0.0
        self.checkpoint = self.root
        self.weights = "default"
        self.adapters = []
        self.is_cache_stale = False
        self.paused = False
        self.is_draining = False
        self.is_loading = False
        self.refuses_new = False
        self.asleep = set()
        self.aborts = 0
        self.scheduled = 0

    async def reach_core(self):
        await until(lambda: not (self.core_frozen or self.is_loading))

    async def control(self, request):
        """The reply, or None if this is no control route that is on."""
        path = request.path
        if path.endswith("_lora_adapter"):
            handler = self.takes_adapters and getattr(self, f"_post_{path[4:]}", None)
        elif path in _TRANSFERS:
            handler = self.dev_mode and self._transfer
        else:
            is_on = self.dev_mode or (path == "/weight_info" and self.tells_weights)
            handler = is_on and getattr(self, f"_{request.method.lower()}_{path[1:]}", None)
        if not handler:
            return None
        arguments = dict(request.query)
        if "tags" in arguments:
            arguments["tags"] = request.query.getall("tags")
        if request.can_read_body:
            arguments |= await request.json()
        if request.method == "POST":
            self.calls.append((path, arguments))
        await self.reach_core()
        if status := self.failing.get(path):
            return error(status, "Scripted failure.")
        # The core finishes what it has begun, even if the caller leaves.
        reply = await asyncio.shield(handler(**arguments))
        return web.json_response(reply) if isinstance(reply, dict) else reply

    async def _stop_scheduler(self, mode, clear_cache):
        self.aborts += mode == "abort"
        if mode != "keep":
            self.paused, self.is_draining = False, True
            await until(lambda: mode == "abort" or not self.scheduled)
        self.paused, self.is_draining = True, False
        if clear_cache:
            self._clear_cache()

    def _clear_cache(self):
        self.is_cache_stale = False
        if self.cache:
            self.cache.clear()

    async def _post_pause(self, mode="abort", clear_cache="true"):
        if mode not in ("abort", "wait", "keep"):
            return error(400, f"Invalid pause mode: {mode}")
        self.refuses_new = mode != "keep"
        await self._stop_scheduler(mode, clear_cache == "true")
        return {"status": "paused"}

    async def _post_resume(self):
        self.paused = self.refuses_new = False
        return {"status": "resumed"}

    async def _get_is_paused(self):
        return {"is_paused": self.paused or self.is_draining}

    async def _post_sleep(self, level="1", mode="abort"):
        await self._stop_scheduler(mode, level != "0")
        if level != "0":
            self.asleep = {"weights", "kv_cache"}
        return {"status": "sleeping", "level": int(level)}

    async def _post_wake_up(self, tags=None):
        self.asleep -= set(tags or self.asleep)
        if not self.asleep:
            await self._post_resume()
        return {"status": "sleeping" if self.asleep else "awake", "tags": tags}

    async def _get_is_sleeping(self):
        return {"is_sleeping": self.paused or self.is_draining or bool(self.asleep)}

    async def _post_reset_prefix_cache(self, reset_running_requests="false", reset_external=None):
        if self.scheduled and reset_running_requests != "true":
            return {"success": False}
        self._clear_cache()
        return {"success": True}

    async def _post_reset_encoder_cache(self):
        return web.Response()

    async def _post_collective_rpc(self, method, kwargs):
        path, delay = kwargs["weights_path"], self.reload_delay
        self.is_loading = True
        await (until(delay.is_set) if isinstance(delay, threading.Event) else asyncio.sleep(delay))
        self.is_loading = False
        if method != "reload_weights" or path in self.bad_paths:
            return error(500, f"Call to collective_rpc method failed: cannot load {path}")
        self.checkpoint, self.is_cache_stale = path, True
        return {"results": [None]}

    async def _post_update_weight_version(self, new_version):
        self.weights = new_version
        return {"success": True, "new_version": new_version}

    async def _get_weight_info(self):
        return {"weight_version": self.weights}

    async def _get_get_world_size(self, include_dp="true"):
        return {"world_size": 1}

    async def _transfer(self, weight_version=None, **_):
        self.weights = weight_version or self.weights
        return {"message": "Done"}

    async def _post_load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        if lora_name in self.adapters and not load_inplace:
            return error(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if lora_path in self.bad_paths:
            return error(404, f"No adapter found for {lora_path}")
        self.adapters = list(dict.fromkeys([*self.adapters, lora_name]))
        return web.Response(text="Success")

    async def _post_unload_lora_adapter(self, lora_name):
        if lora_name not in self.adapters:
            return error(404, f"The lora adapter '{lora_name}' cannot be found.")
        self.adapters = [name for name in self.adapters if name != lora_name]
        return web.Response(text="Success")
