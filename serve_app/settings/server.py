"""The deployments, and who may call them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from serve_app import constraints as c
from serve_app.settings.values import Origin, Period, Resource, Section, Source

KEY_VARIABLE = "PEFT_SERVE_API_KEY"

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


class KeySettings(Section):
    sha256: Annotated[list[Sha256], BeforeValidator(c.as_list), Field(min_length=1)]
    """The key's hash. While it is being rotated, list both."""
    models: Annotated[list[str], BeforeValidator(c.as_list)] = ["*"]
    """Patterns of the names that it may see and use, such as `team-a-*` or `chat:team-a-*`."""
    tokens_per_minute: c.Positive | None = None
    """Prompts and answers together. Each ingress replica grants an equal part."""
    priority: c.Priority = 0
    """Lower goes first. Its requests can ask for a later one only."""
    admin: bool = False
    """It may load, unload, move aliases and pause, and it sees all metrics."""


class Autoscaling(Section):
    min_replicas: c.Count = 1
    """0 lets the model scale to zero."""
    max_replicas: c.Positive | None = None
    """Most replicas of the model. Unset, it is as many as the cluster holds now, up to 4."""
    initial_replicas: c.Count | None = None
    """Replicas at start-up, if not `min_replicas`."""
    target_ongoing_requests: Annotated[Resource, Field(gt=0)] = 16
    """Rows, running and waiting, that one replica should hold."""
    upscale_delay_s: c.Seconds = 10
    """How long load must stay high before a replica is added."""
    downscale_delay_s: c.Seconds = 300
    """How long load must stay low before a replica is removed."""
    downscale_to_zero_delay_s: c.Seconds | None = None
    """The same for the last replica."""
    upscaling_factor: Annotated[Resource, Field(gt=0)] | None = None
    """Multiplies each step up."""
    downscaling_factor: Annotated[Resource, Field(gt=0)] | None = None
    """Multiplies each step down."""
    metrics_interval_s: Period = 2
    """How often replicas report their load."""
    look_back_period_s: Period = 10
    """The window over which load is averaged."""
    aggregation_function: Literal["mean", "max", "min"] = "mean"
    """How load is reduced over that window."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        most = self.max_replicas or math.inf
        if self.min_replicas > most:
            raise ValueError("min_replicas is above max_replicas")
        initial = self.initial_replicas
        if initial is not None and not self.min_replicas <= initial <= most:
            raise ValueError("initial_replicas must lie between min_replicas and max_replicas")
        if self.look_back_period_s <= self.metrics_interval_s:
            raise ValueError("look_back_period_s must be longer than metrics_interval_s")
        return self


class Limits(Section):
    max_body_bytes: c.Positive = 48_000_000
    """A larger request body gets 413."""
    max_text_bytes: c.Positive | None = None
    """The same for the body less its images and audio. Unset, it is `max_body_bytes` if you set
    that, and otherwise 4 MB."""
    max_images: c.Count = 16
    """Most images in one prompt. 0 turns images off, and gives their memory to the KV cache."""
    max_image_bytes: c.Positive = 25_000_000
    """The size of one image's file."""
    max_image_pixels: Annotated[c.Positive, Field(le=170_000_000)] = 80_000_000
    """Its width times its height."""
    max_prompt_pixels: c.Positive = 250_000_000
    """The same for all images of one prompt. A pixel takes four bytes as it is decoded, and up to
    24 more if the model reads images at their full size."""
    max_audio_bytes: c.Positive = 26_214_400
    """The size of one audio file."""
    max_audio_s: Period = 1800
    """How long it may last. Decoding stops there."""
    max_rows_per_request: c.Positive = 128
    """Most prompts in one request that generates, times `n`. Also most windows of one
    long text."""
    max_texts_per_request: c.Positive = 2048
    """Most texts in one request that embeds, ranks or classifies. They enter the queue in parts
    of `max_rows_per_request`."""
    max_pending_rows: c.Positive = 512
    """Most rows of one base, running or waiting, in one ingress replica. Past it comes 429."""
    deadline_s: Period = 600
    """A request ends after this long, cold start included. Draining waits as long."""
    max_retries: c.Count = 2
    """How often a request whose replica died is sent again."""
    stuck_after_s: Period = 300
    """A replica whose engine spends this long on one step is replaced."""

    @property
    def patience_s(self) -> float:
        """How long a process of a replica may be silent. Serve gives up on a replica after 30 s."""
        return max(10, min(self.stuck_after_s, 45))

    @property
    def rows_at_once(self) -> int:
        """The most of the queue that one request may hold."""
        return min(self.max_rows_per_request, self.max_pending_rows)

    @property
    def texts(self) -> int:
        return max(self.max_texts_per_request, self.rows_at_once)

    @property
    def text_bytes(self) -> int:
        is_set = "max_body_bytes" in self.model_fields_set
        return self.max_text_bytes or (self.max_body_bytes if is_set else 4_000_000)


class ServerSettings(Section):
    """The deployments, and who may call them."""

    models: dict[Name, dict[str, Any]] = {}
    """Several bases, by name, each with its own settings. The others here are their defaults."""
    num_cpus: Resource | Literal["auto"] = "auto"
    """CPUs, and so threads, per replica. `auto` is 1 beside a GPU, else one node's, up to 16. The
    bases and applications of one config share a node's CPUs and GPUs equally."""
    ingress_replicas: c.Positive = 1
    """Replicas of the `Ingress` deployment."""
    adapter_affinity: bool = True
    """Send a row to a replica that already holds its adapter, unless that one is much busier."""
    reply_format: Literal["objects", "strings"] = "objects"
    """`strings` makes `POST /` return a list of bare strings."""
    unknown_keys: Literal["refuse", "ignore"] = "refuse"
    """What becomes of a request's key, or a table's column, that is neither applied nor known to
    change nothing. `ignore` is for a client that cannot be changed."""
    auth: Literal["key", "none"] = "key"
    """`none` serves any address without an API key. Otherwise only loopback can do without."""
    api_key_sha256: Sha256 | None = None
    """The SHA-256 of the API key, for clusters where `PEFT_SERVE_API_KEY` cannot be set."""
    keys: dict[Name, KeySettings] = {}
    """More API keys, by name, each with its own rights."""
    usage_log: Source | None = None
    """A folder that gets a JSON line for each request that used tokens."""
    allowed_origins: Annotated[list[Origin], BeforeValidator(c.as_list)] = []
    """Web pages that may call the server, such as `https://app.example.com`. `*` is any."""
    media_hosts: Annotated[list[str], BeforeValidator(c.as_list)] = []
    """Hosts that images may be fetched from, such as `*.example.com` or `cdn.example.com:8443`.
    Without a port, only 80 and 443 are meant. `data:` URLs are always read."""
    autoscaling: Autoscaling = Autoscaling()
    limits: Limits = Limits()

    @property
    def ignores_unknown_keys(self) -> bool:
        return self.unknown_keys == "ignore"
