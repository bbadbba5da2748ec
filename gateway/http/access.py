"""Who may call what: the checks of a request's port, host name, origin and key."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import sha256
from typing import get_args
from urllib.parse import urlsplit

from gateway.engines.controls import TransferCall
from gateway.errors import ApiError, quoted
from gateway.http.exchange import Exchange
from gateway.http.routes.pages import is_page
from gateway.keys.keyring import Keyring

HEALTH_PATHS = frozenset({"/health", "/health/live"})
ADMIN_PATHS = frozenset(
    {
        *("/weights", "/weight_info", "/update_weight_version", "/engines", "/get_world_size"),
        *("/pause", "/resume", "/is_paused", "/sleep", "/wake_up", "/is_sleeping"),
        *("/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
        *(f"/{call}" for call in get_args(TransferCall)),
        "/conversations",
    }
)
"""The routes that take only the admin key, and are off without one."""
_SHARED_PATH = re.compile(r"/conversations/[^/]+(/metadata)?|/v1/models(/.+)?")
"""The routes that take the admin key as well as an API key."""
_STREAM_ADDRESSES = "/v1/streams/"  # Such an address is its own credential, and needs no key.


@dataclass(frozen=True, slots=True, kw_only=True)
class AccessRules:
    """The options that decide who may call: keys, the metrics port and web origins."""

    keyring: Keyring
    admin_key: str | None
    metrics_port: int | None
    origins: Sequence[str]
    """As a browser writes them."""
    is_private: bool
    """The server listens on loopback, and has not been told to serve anyone."""


class Access:
    """Refuses a request that its sender may not make, and names the team of one that passes."""

    def __init__(self, rules: AccessRules) -> None:
        self._keyring = rules.keyring
        self._needs_key = rules.keyring.is_required
        self._admin_digest = sha256(rules.admin_key.encode()).digest() if rules.admin_key else None
        """Digests have one length, so comparing them does not give a key's length away."""
        self._metrics_port = rules.metrics_port
        self._origins = frozenset(rules.origins)
        names = {"localhost", socket.gethostname().lower()}
        names.update(_name_in(origin.partition("://")[2]) for origin in self._origins)
        self._names = names - {""}
        self._is_local = rules.is_private and "*" not in self._origins
        """A route with no key is meant for this machine alone, so its Host header is checked."""

    def check(self, exchange: Exchange) -> None:
        scope = exchange.scope
        path = scope["path"]
        is_metrics_port = scope["server"][1] == self._metrics_port
        if is_metrics_port and path != "/metrics":
            raise ApiError(404, "not_found", "This port serves only /metrics.")
        if self._is_local and (is_metrics_port or not self._needs_key) and path not in HEALTH_PATHS:
            self._check_host(exchange)
        self._check_origin(exchange)
        if path == "/metrics":
            if not is_metrics_port:
                self._check_admin_key(exchange)
        elif not (path in HEALTH_PATHS or is_page(path) or path.startswith(_STREAM_ADDRESSES)):
            self._check_key(exchange, path)
            exchange.connection.transport.is_trusted = True

    def _check_key(self, exchange: Exchange, path: str) -> None:
        if path in ADMIN_PATHS:
            if not self._admin_digest:
                message = "This route is off. Start tokenwire with --admin-key to turn it on."
                raise ApiError(404, "controls_off", message)
            self._check_admin_key(exchange)
            exchange.is_admin = True
        elif self._admin_digest and _SHARED_PATH.fullmatch(path):
            exchange.is_admin = self._has_admin_key(exchange)
        if not self._needs_key:
            return
        if not (self._find_team(exchange) or exchange.is_admin):  # The admin may be in a team too.
            raise _refusal(exchange, "API key")
        if exchange.scope["type"] == "websocket":
            exchange.has_valid_key = partial(self._find_team, exchange)

    def _find_team(self, exchange: Exchange) -> bool:
        """A client may fill both headers from different settings, so one right key is enough."""
        for key in _sent_keys(exchange):
            if team := self._keyring.find(key):
                exchange.team = team
                exchange.key_digest = sha256(key).hexdigest()
                return True
        return False

    def _has_admin_key(self, exchange: Exchange) -> bool:
        digests = (sha256(key).digest() for key in _sent_keys(exchange))
        return any(hmac.compare_digest(each, self._admin_digest or b"") for each in digests)

    def _check_admin_key(self, exchange: Exchange) -> None:
        if self._admin_digest:
            if not self._has_admin_key(exchange):
                raise _refusal(exchange, "admin key")
        elif self._needs_key:
            message = "With API keys set, /metrics needs --admin-key or --metrics-port."
            raise ApiError(404, "metrics_off", message)

    def _check_host(self, exchange: Exchange) -> None:
        """A web page can point its own name at 127.0.0.1, and then read us as its own origin."""
        if exchange.scope["type"] == "websocket" and b"origin" not in exchange.headers:
            return  # Another gateway's link. A browser's WebSocket always has an origin.
        host = exchange.header(b"host")
        name = _name_in(host[:300])
        if host and not (name in self._names or name.endswith(".localhost") or _is_address(name)):
            message = (
                f"With no key, the server does not answer to the host name {quoted(host)}. Call it "
                "as localhost, or start it with --allow-origin http://NAME or with --api-key."
            )
            raise ApiError(403, "host_not_allowed", message)

    def _check_origin(self, exchange: Exchange) -> None:
        """Any page that a user visits can send a POST to their localhost."""
        origin = exchange.header(b"origin")
        if not (
            not origin
            or origin in self._origins
            or "*" in self._origins
            or origin.partition("://")[2] == exchange.header(b"host")
            # A browser's own word counts too, as a proxy may have rewritten Host.
            or exchange.header(b"sec-fetch-site") == "same-origin"
        ):
            message = "Pages of this origin may not call the server. See --allow-origin."
            raise ApiError(403, "origin_not_allowed", message)


def _sent_keys(exchange: Exchange) -> list[bytes]:
    scheme, _, bearer = exchange.headers.get(b"authorization", b"").partition(b" ")
    sent = [bearer if scheme.lower() == b"bearer" else b"", exchange.headers.get(b"x-api-key", b"")]
    return [key for key in map(bytes.strip, sent) if key]


def _refusal(exchange: Exchange, wanted: str) -> ApiError:
    if _sent_keys(exchange):
        return ApiError(401, "invalid_api_key", f"The {wanted} is not valid.")
    advice = "Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return ApiError(401, "invalid_api_key", f"This route needs an {wanted}. {advice}")


@lru_cache(64)
def _name_in(host: str) -> str:
    """A Host header's name, without its port. Empty if it has none."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


@lru_cache(64)
def _is_address(name: str) -> bool:
    """An IP address is looked up nowhere, so no page can point it at us."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
