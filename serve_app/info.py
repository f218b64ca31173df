"""What a replica tells of its model, its adapters and its tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from serve_app.events import Token
from serve_app.findings import Finding
from serve_app.messages import Task


@dataclass(frozen=True)
class Tokenized:
    tokens: Sequence[Token]
    spans: Sequence[tuple[int, int]]
    context_length: int


@dataclass(frozen=True)
class TokenizerInfo:
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    method: str
    rank: int | None
    tensors_applied: int
    tensors_saved: int
    engine: str
    tier: str
    engine_reason: str
    version: str
    labels: Sequence[str] | None
    """A classifier's. None for any other adapter."""
    task: Task


@dataclass(frozen=True)
class RankInfo:
    pid: int
    device: str


@dataclass(frozen=True)
class ModelInfo:
    model_id: str
    """What a request gets when it names no adapter."""
    task: Task
    """That of `model_id`."""
    base_model: str
    base_task: Task
    reads_images: bool
    takes_tools: bool
    architecture: str
    is_encoder_decoder: bool
    dtype: str
    quantization: str | None
    device: str
    ranks: Sequence[RankInfo]
    """The processes of the replica that answered."""
    engine: str
    engine_reason: str
    max_total_tokens: int
    has_chat_template: bool
    prompt_fields: Sequence[str]
    adapter_names: Sequence[str]
    adapters: Sequence[AdapterInfo]
    """The adapters that are loaded now."""
    load: Mapping[str, int]
    broken_adapters: Mapping[str, str]
    """The folders of `adapter_dir` that cannot be served, each with its cause."""
    base_version: str
    expects_chat: bool
    """Whether the default model is best asked with a chat, and not with raw text."""
    aliases: Mapping[str, Mapping[str, float]]
    """For each alias, the share of its requests that each adapter gets."""
    update_error: str | None
    """Why the latest `user_config` was refused. The one before it is then still served."""
    findings: Sequence[Finding]
    """What loading found in the base and in the adapters that are loaded now."""
