"""How rows run."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from serve_app import constraints as c
from serve_app.settings.values import Resource, Section


class Batching(Section):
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


class EngineSettings(Section):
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
    """GPUs per replica. `auto` is `tensor_parallel_size` or 1 if the cluster has a GPU, else 0."""
    tensor_parallel_size: c.Positive | None = None
    """Split each layer over this many processes, each with a GPU. Unset, it is `num_gpus` where
    the model can be split. With `num_gpus: 0` the processes share the CPU."""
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

    @model_validator(mode="after")
    def _a_card_for_each_rank(self) -> Self:
        size = self.tensor_parallel_size or 1
        if size > 1 and self.num_gpus not in ("auto", 0, size):
            raise ValueError(
                f"`tensor_parallel_size` is {size}, and each rank needs one whole GPU. Set "
                f"`num_gpus: {size}`, or leave it out"
            )
        return self
