"""The settings that the engines take."""

from dataclasses import dataclass

_STEP_TOKENS = {"cpu": 256, "cuda": 2048}
_SOURCE_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class EngineOptions:
    context_length: int
    max_rows: int = 64
    max_adapters: int = 16
    max_padded_rows: int = 16
    adapter_bytes: int | None = None
    step_tokens: int | None = None
    kv_tokens: int | None = None
    prefix_cache: bool = True
    speculation: bool = True
    tuning: bool = True
    image_bytes: int = 0
    """What is kept free for reading images."""
    gpu_share: float = 1.0
    """The part of the card's memory that an engine may count as its own."""

    def step_tokens_on(self, device_type: str) -> int:
        return self.step_tokens or _STEP_TOKENS[device_type]

    def source_tokens_on(self, device_type: str) -> int:
        """The same for an encoder. It reads whole inputs, so its steps are larger."""
        return self.step_tokens or _SOURCE_TOKENS[device_type]
