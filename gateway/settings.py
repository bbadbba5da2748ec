"""Every option of `tokenwire serve`. The command line is made from these fields."""

from __future__ import annotations

import ipaddress
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _split(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    return [word for item in items for word in item.replace(",", " ").split()]


def _server_url(text: str) -> str:
    """A server's root, from what people paste: with no scheme, or with the `/v1` of a base URL."""
    url = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "dns+http") or not parts.hostname or parts.port == 0:
        raise ValueError("expected http://HOST:PORT, https://HOST:PORT or dns+http://NAME:PORT")
    if parts.username is not None:
        raise ValueError("give the key with --upstream-api-key, not in the URL")
    return url


def _with_password(url: str, password: str) -> str:
    scheme, _, rest = url.partition("://")
    parts = urlsplit(url)
    if not rest or parts.password is not None:
        raise ValueError("--store-password needs a --store URL that has no password")
    address = rest if parts.username is None else rest.partition("@")[2]
    return f"{scheme}://{parts.username or ''}:{quote(password, safe='')}@{address}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Url = Annotated[str, AfterValidator(_server_url)]
Urls = Annotated[list[Url], NoDecode, BeforeValidator(_split)]


class LoadSettings(BaseSettings):
    """The options that `tokenwire tokens` shares with `tokenwire serve`."""

    model_config = SettingsConfigDict(
        env_prefix="TOKENWIRE_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        str_strip_whitespace=True,
    )

    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit on the Hub, of the model and of its tokenizer. Default: main."""
    trust_remote_code: bool = False
    """Run the Python code that the model or its tokenizer ships, with this process's rights."""

    @property
    def load_options(self) -> dict[str, Any]:
        """As transformers names them."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


class Settings(LoadSettings):
    """The options, from the command line or the environment. A field's docstring is its help."""

    model: str | None = None
    """A Hub name or a folder. With --upstream: the only model to serve. Default: all of them."""
    engine: Literal["local", "vllm"] | None = None
    """The engine that this process runs. Default: vllm if it is installed and has a GPU."""
    upstream: Urls = []
    """A running vLLM or tokenwire engine; repeatable. dns+http://NAME:PORT follows the DNS."""
    upstream_api_key: str | None = None
    """The key that upstreams ask for."""
    upstream_admin_key: str | None = None
    """The key that upstreams ask for on their control routes. Default: --upstream-api-key."""
    models: FilePath | None = None
    """A TOML file that gives each model of --upstream its own tokenizer, template and so on."""
    tokenizer: str | None = None
    """A Hub name or a folder, if the tokenizer is not the model's."""
    served_model_name: str | None = None
    """The name that clients give as `model`."""
    chat_template: FilePath | None = None
    """A Jinja file to use in place of the model's chat template."""
    reply_format: str | None = None
    """How the model writes tool calls and reasoning: a built-in name, a JSON file, or none."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    """The local engine's precision. Default: float32 on a CPU, else the weights' own."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    """Whether logprobs are the model's own (the default), or those that were sampled from."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """The port to listen on."""
    api_key: Words = []
    """A key that clients send as a Bearer token, or sha256:HEX of one; repeatable."""
    api_key_file: FilePath | None = None
    """A file of keys, one to a line. A change needs no restart."""
    teams: FilePath | None = None
    """A TOML file of teams, with their keys, models and limits. A change needs no restart."""
    admin_key: Annotated[str, Field(min_length=1)] | None = None
    """The key for control routes, which are off without it. With API keys, so is /metrics."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """A second port, which serves only /metrics and asks for no key."""
    allow_anonymous: bool = False
    """Serve with no key beyond loopback, and under any host name."""
    allow_origin: Words = []
    """A web origin whose pages may call the gateway; repeatable. * allows all."""

    max_streams: PositiveInt = 8192
    """Choices being generated at once. More get a 503."""
    max_streams_per_key: PositiveInt | None = None
    """The same for a team with no max_streams. More get a 429. With several teams: 7/8 of it."""
    max_body_bytes: PositiveInt = 16 << 20
    """The largest request body."""
    max_buffered_bytes: PositiveInt = 2 << 30
    """Memory for the bodies and unsent replies of all requests in flight. More get a 503."""
    request_timeout: PositiveFloat = 30
    """Seconds for a client to send its headers, and again for its body."""
    reader_timeout: PositiveFloat = 120
    """Seconds after which a client that reads nothing is dropped."""
    keep_alive: PositiveFloat = 10
    """Seconds of silence after which a stream gets a comment."""
    drain_timeout: NonNegativeFloat = 60
    """Seconds that open streams have to finish after SIGTERM."""

    routing: Literal["prefix", "round-robin"] = "prefix"
    """How a request's engine is chosen."""
    max_hold: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 480
    """Seconds that a request may wait here so that it evicts no history in use. 0 holds none."""
    max_moves: NonNegativeInt = 2
    """How many engine failures one stream may outlive."""
    health_timeout: PositiveFloat = 5
    """Seconds after which an engine that sends nothing and answers no health check is hung."""
    stall_timeout: PositiveFloat = 30
    """Seconds after which a silent stream is moved, and an engine that takes no step is hung."""

    resume_timeout: PositiveFloat = 60
    """Seconds that a resumable stream is kept with no reader."""
    resume_bytes: PositiveInt = 256 << 20
    """Bytes of events kept for all resumable streams. Each team is sure of an equal share."""
    peers: Url | None = None
    """dns+http://NAME:PORT of all replicas, so that any can reach a resumable stream's holder."""
    replica_address: str | None = None
    """This replica's IP address among --peers."""

    store: Annotated[str, Field(pattern=r"^((redis|rediss|unix)://|(memory|none)$)")] = "memory"
    """Where conversations are kept: memory, redis://... of a Valkey or Redis, or none."""
    store_password: str | None = None
    """The password of --store, if its URL has none."""
    conversation_timeout: PositiveInt = 3600
    """Seconds that an unused conversation is kept."""
    conversation_bytes: PositiveInt = 1 << 30
    """Bytes of conversations kept in memory. In any store one may use a sixteenth, and one of
    several teams a third (of maxmemory, if Redis tells it)."""
    conversation_namespace: str | None = None
    """The model path under which a Redis holds this model's conversations, where that cannot be
    told: after a change of the served name, or if an earlier release used several paths."""

    @property
    def origins(self) -> list[str]:
        """As a browser writes them."""
        return [origin.lower().rstrip("/") for origin in self.allow_origin]

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_key_file or self.teams)

    @model_validator(mode="after")
    def _agree(self) -> Settings:
        if not (self.has_keys or self.allow_anonymous or is_loopback(self.host)):
            raise ValueError(
                f"--host {self.host} is open to other machines: "
                "give --api-key or --teams, or --allow-anonymous to serve without one"
            )
        if self.metrics_port == self.port:
            raise ValueError("--metrics-port must differ from --port")
        if self.upstream and self.engine:
            raise ValueError("give --engine or --upstream, not both")
        if self.dtype and (self.upstream or self.engine == "vllm"):
            raise ValueError("--dtype is for the local engine; vLLM's own options go after --")
        if self.logprobs_mode and self.upstream:
            raise ValueError("--logprobs-mode is an engine's option; give it to each upstream")
        if self.store_password:
            self.store = _with_password(self.store, self.store_password)
        if bool(self.peers) != bool(self.replica_address):
            raise ValueError("--peers and --replica-address go together")
        return self
