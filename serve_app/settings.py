"""The `args` of a Serve config. docs/settings.md is generated from the descriptions here."""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from serve_app import constraints as c
from serve_app.errors import SettingsError, did_you_mean, listed
from serve_app.findings import Code
from serve_app.messages import BASE_NAME, DEFAULT_NAME, DEFAULT_NAMES

_BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "hdfs")
KEY_VARIABLE = "PEFT_SERVE_API_KEY"
TEMPLATE_FIELD = r"\{([A-Za-z_]\w*)\}"


def is_bucket(source: str) -> bool:
    return source.partition("://")[0] in _BUCKET_PROTOCOLS and "://" in source


def has_credentials(source: str) -> bool:
    """Azure's URLs have an @ of their own, but no colon before it."""
    return is_bucket(source) and bool(re.search(r"://[^@/]*:[^@]*@|\?", source))


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_origin(value: str) -> str:
    """As a browser sends it."""
    origin = value.rstrip("/").lower()
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
        raise ValueError("it should be a scheme and a host, such as https://app.example.com")
    return origin


def _as_weights(value: object) -> object:
    if not isinstance(value, Mapping | str | int | float):
        raise ValueError("it should be an adapter's name, or names with weights")
    return value if isinstance(value, Mapping) else {value: 1}


def _without_credentials(source: str) -> str:
    if has_credentials(source):
        raise ValueError("a bucket's URL may hold no key or query; set those in the environment")
    return source


Source = Annotated[
    str, Field(min_length=1), BeforeValidator(_path_as_text), AfterValidator(_without_credentials)
]
Origin = Annotated[str, AfterValidator(_as_origin)]
Resource = Annotated[float, Field(ge=0, allow_inf_nan=False), c.NUMBER]
Period = Annotated[c.Seconds, Field(gt=0)]
Weights = Annotated[dict[str, Annotated[Resource, Field(le=1e9)]], BeforeValidator(_as_weights)]


def check_alias(name: str, weights: Mapping[str, float]) -> None:
    if name == BASE_NAME or name in DEFAULT_NAMES - {DEFAULT_NAME}:
        raise ValueError(f"the name {name!r} is reserved; give this alias another")
    if not any(weights.values()):
        raise ValueError(f"{name!r} needs an adapter whose weight is above 0")


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}


class GenerationDefaults(_Section):
    max_new_tokens: c.Positive | None = None
    """Most tokens in an answer. Unset everywhere, it is 128, but a chat on `/v1` runs until it
    ends or the context is full, and `/v1/completions` makes 16."""
    max_length: c.Positive | None = None
    """Most tokens in prompt and answer together; `max_new_tokens` wins over it."""
    min_new_tokens: c.Count | None = None
    """EOS is held back until the answer is this long."""
    do_sample: bool | None = None
    """Sample, or take the likeliest token."""
    temperature: c.Temperature | None = None
    """0 is greedy."""
    top_k: c.TopK | None = None
    """0 or -1 turns the filter off."""
    top_p: c.Mass | None = None
    """1 turns the filter off."""
    typical_p: c.Mass | None = None
    """1 turns the filter off."""
    min_p: c.Probability | None = None
    """0 turns the filter off."""
    repetition_penalty: c.RepetitionPenalty | None = None
    """As in transformers: covers prompt and answer."""
    frequency_penalty: c.Penalty | None = None
    """As in OpenAI's API: covers the answer."""
    presence_penalty: c.Penalty | None = None
    """As in OpenAI's API: covers the answer."""
    no_repeat_ngram_size: c.Count | None = None
    """No run of this many tokens occurs twice."""
    stop: c.Stops | None = None
    """Strings that end the answer."""
    seed: c.Seed | None = None
    """Makes sampling repeatable."""
    skip_special_tokens: bool | None = None
    """Unset, only control tokens are hidden. True hides every special token, and false only the
    EOS that ends the answer."""
    return_full_text: bool | None = None
    """Put the prompt in front of the answer, on the native routes."""


class Batching(_Section):
    max_batch_size: c.Positive = 16
    """Most rows that `@serve.batch` groups into one call, and that one padded call holds."""
    wait_s: c.Seconds = 0.01
    """How long a row waits for others to join its group."""
    stream_interval_s: c.Seconds = 0.1
    """A stream sends its tokens in bundles this far apart. Its first and last are not held back."""
    max_stream_slowdown: Annotated[Resource, Field(ge=1)] = 1
    """Under load that interval is multiplied by the square root of the number of streams, or by
    this if it is less. Raising it saves the CPU some messages, and makes streams stutter."""
    max_running_rows: c.Positive = 64
    """Most rows in the continuous engine's running batch."""
    max_running_adapters: c.Positive = 16
    """Most different adapters that generate at once, in each engine."""
    max_adapter_bytes: Annotated[int, Field(ge=1), c.NUMBER] | None = None
    """The continuous engine's budget for adapters on the device. Unset, it is a fifth of the
    memory that weights and activations leave. One adapter may always run."""
    max_step_tokens: c.Positive | None = None
    """Prompt tokens prefilled in one step. Unset, it is 2048 on a GPU and 256 on a CPU. Streams
    wait meanwhile, so a lower value makes them smoother and the replica slower."""


class Autoscaling(_Section):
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


class Limits(_Section):
    max_body_bytes: c.Positive = 48_000_000
    """A larger request body gets 413."""
    max_text_bytes: c.Positive | None = None
    """The same for the body less its images. Unset, it is `max_body_bytes` if you set that, and
    otherwise 4 MB."""
    max_images: c.Count = 16
    """Most images in one prompt. 0 turns images off, and gives their memory to the KV cache."""
    max_image_bytes: c.Positive = 25_000_000
    """The size of one image's file."""
    max_image_pixels: Annotated[c.Positive, Field(le=170_000_000)] = 80_000_000
    """Its width times its height."""
    max_prompt_pixels: c.Positive = 250_000_000
    """The same for all images of one prompt. A pixel takes four bytes as it is decoded, and up to
    24 more if the model reads images at their full size."""
    max_rows_per_request: c.Positive = 128
    """Most prompts in one request that generates, times `n`."""
    max_texts_per_request: c.Positive = 2048
    """Most texts in one request that embeds, ranks or classifies. They enter the queue in parts
    of `max_rows_per_request`."""
    max_pending_rows: c.Positive = 512
    """Most rows, running or waiting, for one ingress replica. Past it, requests get 429."""
    deadline_s: Period = 600
    """A request ends after this long, cold start included. Draining waits as long."""
    max_retries: c.Count = 2
    """How often a request whose replica died is sent again."""
    stuck_after_s: Period = 300
    """A replica whose engine spends this long on one step is replaced."""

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


class ModelSettings(_Section):
    """Which weights are meant, and how they are loaded."""

    model: Source
    """An adapter, a full model or a Trainer output: a folder, a bucket such as `s3://bucket/run`,
    or a hub id such as `org/name` or `org/name@revision`. It answers the requests that name no
    adapter."""
    revision: str | None = None
    """The hub branch, tag or commit of `model`."""
    checkpoint: str | None = None
    """The subfolder of `model` to serve, such as `checkpoint-500`."""
    weights: Literal["auto", "adapter", "full"] = "auto"
    """Which to serve when `model` holds both an adapter and a full model."""
    base_model: Source | None = None
    """Overrides the base that the adapter in `model` names. Adapters that name it are accepted."""
    tokenizer: Source | None = None
    """Overrides the tokenizer. Unset, it is the adapter's own, else the base's."""
    allow: Annotated[list[Code], BeforeValidator(c.as_list)] = []
    """The codes of the findings to accept. Each refusal names its own."""
    handler: Source | None = None
    """A `handler.py` to run in place of the engines. Its `EndpointHandler` is given `model`."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """On a CPU, `auto` is bfloat16 for weights saved in it, else float32. On a GPU it is
    bfloat16, unless the weights are saved in float16 or the card lacks bfloat16. An encoder
    that is not saved in bfloat16 gets float16 there, or float32 if that overflows."""
    quantization: Literal["8bit", "4bit"] | None = None
    """Quantizes the base with bitsandbytes while loading. 4-bit is NF4."""
    trust_remote_code: bool = False
    """Allows Python code that comes with the model to run."""


class CatalogSettings(_Section):
    """The adapters that requests can name."""

    adapters: dict[str, Source] = {}
    """More adapters of the same base, by the name that requests use."""
    adapter_dir: Source | None = None
    """A folder or bucket whose subfolders are adapters, each loaded on first use."""
    hub_adapters: Annotated[list[str], BeforeValidator(c.as_list)] = []
    """Patterns, such as `my-org/*`, of the hub ids that requests may name. Each is loaded on first
    use. A request may give a revision only if the pattern has one, as `my-org/*@v*` does."""
    aliases: dict[str, Weights] = {}
    """More names for adapters: `{prod: support-v2}`, or `{prod: {support-v2: 9, support-v3: 1}}`
    to split the requests. The alias `default` takes the requests that name no adapter."""
    load_roots: Annotated[list[Source], BeforeValidator(c.as_list)] = []
    """Folders or buckets from under which `/v1/load_lora_adapter` may load. Without any, that
    route, `/v1/aliases` and `/pause` are refused."""
    state_dir: Source | None = None
    """A folder on Ray's head node, or a bucket, that keeps what those routes have set. Unset, it
    is `peft-serve` under `$XDG_STATE_HOME`. Each application and base has a subfolder there."""
    max_loaded_bytes: Annotated[int, Field(ge=1), c.NUMBER] = 4_000_000_000
    """The files of all adapters that were loaded by request, which `state_dir` holds."""
    max_cached_adapters: c.Positive = 64
    """Most idle adapters that a replica keeps in memory, besides those under `adapters`."""

    @field_validator("adapters")
    @classmethod
    def _usable_names(cls, adapters: dict[str, str]) -> dict[str, str]:
        for name in adapters:
            if name == BASE_NAME or name in DEFAULT_NAMES:
                raise ValueError(f"the name {name!r} is reserved; give this adapter another")
        return adapters

    @field_validator("hub_adapters")
    @classmethod
    def _name_an_owner(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if "/" not in pattern.partition("@")[0]:
                raise ValueError(f"{pattern!r} should have the form OWNER/NAME, such as my-org/*")
        return patterns

    @field_validator("aliases")
    @classmethod
    def _usable_aliases(cls, aliases: dict[str, Weights], info: ValidationInfo) -> object:
        for name, weights in aliases.items():
            check_alias(name, weights)
            if name in info.data.get("adapters", ()):
                raise ValueError(f"{name!r} is also an adapter's name; give this alias another")
            chained = weights.keys() & aliases.keys() - {DEFAULT_NAME}
            if chained:
                raise ValueError(f"{name!r} names the alias {min(chained)!r}; name an adapter")
        return aliases


class EngineSettings(_Section):
    """How rows run."""

    engine: Literal["auto", "continuous", "padded"] = "auto"
    """`auto` is `continuous` where a start-up probe matches transformers + PEFT."""
    tuning: bool = True
    """Compiled kernels on a CPU; Triton kernels and CUDA graphs on a GPU."""
    speculation: bool = True
    """While few rows run, guess their next tokens and verify them in the same step."""
    prefix_cache: bool | Literal["scoped"] = "scoped"
    """Who shares the KV of a prompt's start, and earlier answers as guesses: requests of one
    scope, all requests (`true`), or none."""
    kv_cache_tokens: Annotated[c.Positive, Field(ge=64)] | None = None
    """The continuous engine's KV budget. Unset, it follows free memory."""
    max_total_tokens: Annotated[c.Positive, Field(ge=2)] | None = None
    """Lowers the context length: prompt and answer together."""
    num_gpus: Resource | Literal["auto"] = "auto"
    """GPUs per replica. `auto` is 1 if the cluster has a GPU, else 0."""
    preload_towers: bool = True
    """Put a vision tower on the GPU at start-up, and keep room there for reading images. With
    false the KV cache gets that room, and the first image may find none."""
    require_gpu: bool = False
    """Refuse to start without every GPU that was asked for. Otherwise the CPU takes over."""
    batching: Batching = Batching()

    @field_validator("num_gpus")
    @classmethod
    def _whole_cards(cls, count: float | str) -> float | str:
        if isinstance(count, float) and count > 1 and not count.is_integer():
            raise ValueError("above 1 it must be a whole number")
        return count


class TextSettings(_Section):
    """How a request becomes tokens, and how its answer is read."""

    prompt_template: str | None = None
    """Wraps text prompts. `{inputs}` is the text; with several `{fields}`, `inputs` is an object.
    Other braces are plain text."""
    max_input_tokens: c.Positive | None = None
    """Cuts longer prompts to this. The template is kept whole; a chat loses its start."""
    truncation_side: Literal["right", "left"] = "right"
    """The end of the user's text that `max_input_tokens` cuts off."""
    text_as_chat: bool = False
    """Treat a text prompt as a user's chat message."""
    system_prompt: str | None = None
    """Opens every chat that has no system message."""
    chat_template: str | None = None
    """A Jinja chat template, or the file that holds one. It overrides the model's."""
    tool_format: Literal["hermes", "qwen_xml", "llama3", "mistral"] | None = None
    """How tool calls are written. It overrules the tokenizer and the chat template."""
    reasoning_tags: tuple[c.StopString, c.StopString] | None = None
    """What opens and closes reasoning, likewise. For example, `["<think>", "</think>"]`."""
    allow_control_tokens: bool = False
    """Lets a template's control tokens act as such when a message or a field spells them."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """`processed` gives an answer's log probabilities after penalties, temperature and filters,
    which is what RL trainers expect."""
    generation: GenerationDefaults = GenerationDefaults()

    @field_validator("prompt_template")
    @classmethod
    def _has_a_field(cls, template: str) -> str:
        if not re.search(TEMPLATE_FIELD, template):
            raise ValueError("it has no field, so it would drop the user's text; add {inputs}")
        return template


class ServerSettings(_Section):
    """The deployments, and who may call them."""

    num_cpus: Resource | Literal["auto"] = "auto"
    """CPUs, and so threads, per replica. `auto` is 1 beside a GPU, else one node's, up to 16. The
    applications of one config share a node's CPUs and GPUs equally."""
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
    api_key_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """The SHA-256 of the API key, for clusters where `PEFT_SERVE_API_KEY` cannot be set."""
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


class Settings(ServerSettings, TextSettings, EngineSettings, CatalogSettings, ModelSettings):
    """All keys. A layer that needs only one group of them takes that group's type."""

    @model_validator(mode="after")
    def _nothing_that_a_handler_ignores(self) -> Self:
        if not self.handler:
            return self
        ignored = [
            name
            for name in _NOT_FOR_A_HANDLER
            if getattr(self, name) != Settings.model_fields[name].default
        ]
        if ignored:
            raise ValueError(
                f"`handler` loads and runs the model itself, so {listed(ignored)} would do "
                "nothing. Remove them, or remove `handler`"
            )
        return self

    def for_one_user(self) -> Self:
        """Where all requests come from the same person, they may share all prefixes."""
        if "prefix_cache" in self.model_fields_set:
            return self
        return self.model_copy(update={"prefix_cache": True})


_NOT_FOR_A_HANDLER = (
    {*ModelSettings.model_fields, *CatalogSettings.model_fields, *TextSettings.model_fields}
    | {"max_total_tokens", "reply_format"}
) - {"model", "revision", "handler", "allow"}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate `values`, naming every wrong key."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        lines = dict.fromkeys(_describe(problem) for problem in error.errors())
        raise SettingsError("The settings are wrong. " + " ".join(lines)) from None


def with_user_config(settings: Settings, user_config: object) -> Settings:
    """`settings`, with the `adapters` and `aliases` of Ray's `user_config` laid over by name."""
    named: dict[str, Any] = {"adapters": settings.adapters, "aliases": settings.aliases}
    given = {} if user_config is None else user_config
    if not isinstance(given, Mapping):
        raise SettingsError("`user_config` should be an object with `adapters` or `aliases`.")
    for key, entries in given.items():
        if key not in named:
            raise SettingsError(
                f"`user_config` takes only `adapters` and `aliases`, and has {key!r}."
                f"{did_you_mean(str(key), named)} Other settings go under `args`."
            )
        if entries is not None:
            named[key] = named[key] | dict(entries) if isinstance(entries, Mapping) else entries
    checked = parse_settings({"model": settings.model, **named})
    return settings.model_copy(update={key: getattr(checked, key) for key in named})


def sections() -> dict[str, type[BaseModel]]:
    """Each group of keys, by the prefix that its keys have."""
    nested = {
        f"{name}.": type(field.default)
        for name, field in Settings.model_fields.items()
        if isinstance(field.default, _Section)
    }
    return {"": Settings, **nested}


def _describe(problem: Mapping[str, Any]) -> str:
    key = c.location(problem)
    if key.startswith(("num_gpus", "num_cpus")) and problem["type"] != "value_error":
        return f"`{problem['loc'][0]}`: Input should be `auto` or a number from 0 up."
    if key.startswith("prefix_cache"):
        return "`prefix_cache`: Input should be `scoped`, `true` or `false`."
    if not key:
        return f"{c.cause(problem)}."
    if problem["type"] != "extra_forbidden":
        return f"`{key}`: {c.cause(problem)}."
    known = [prefix + name for prefix, model in sections().items() for name in model.model_fields]
    misplaced = [name for name in known if name.split(".")[-1] == problem["loc"][-1]]
    hint = f" Did you mean {misplaced[0]!r}?" if misplaced else did_you_mean(key, known)
    return f"`{key}` is not a setting.{hint}"
