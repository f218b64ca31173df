"""Decode a row that is alone with one compiled call a layer, in place of some fifty small ones."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor

from serve_app.engine.blocks import BLOCK_SIZE
from serve_app.engine.cache import PagedCache
from serve_app.engine.cpu.compiler import Compilation, CompiledLayer
from serve_app.engine.cpu.fusing import FusedLinear, fused_linears
from serve_app.engine.cpu.llama import FusedLlamaForward, head_norm_weight
from serve_app.engine.cpu.lone_layer import LayerWeights, Place, Shape
from serve_app.engine.forward import UnsupportedError
from serve_app.engine.merge import Merger, stored_dtype
from serve_app.engine.row import Weights
from serve_app.engine.scheduler import Chunk
from serve_app.engine.tolerance import logit_error
from serve_app.errors import summary

logger = logging.getLogger(__name__)

# It saves about half a millisecond a layer. That is too little for a shallow model, and beside the
# time to read a large layer it does not pay for another copy of the weights.
FEWEST_LAYERS = 8
_MOST_LAYER_BYTES = 64 * 2**20
_COMPILER_BYTES = 2 * 2**30
LONGEST_ROW = 4096  # embedding bags attend faster, which at twice this outweighs the saving


def is_worth_compiling(model: Any) -> bool:
    layers = model.model.layers
    size = sum(parameter.nbytes for parameter in layers[0].parameters())
    fits = psutil.virtual_memory().available > 2 * len(layers) * size + _COMPILER_BYTES
    return len(layers) >= FEWEST_LAYERS and size <= _MOST_LAYER_BYTES and fits


class LoneRow:
    """Serves one set of weights, from its own merged copy, once its logits have been checked."""

    def __init__(
        self, model: Any, forward: FusedLlamaForward, weights: Weights, tolerance: float
    ) -> None:
        self._is_checked = False
        self._forward, self._tolerance = forward, tolerance
        self._merger = Merger(weights)
        self._layer: CompiledLayer | None = None
        config, attention = model.config, model.model.layers[0].self_attn
        dtype = stored_dtype(model.dtype)
        self._shape = Shape(
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=attention.head_dim,
            block_size=BLOCK_SIZE,
            scale=attention.scaling,
            epsilon=config.rms_norm_eps,
            has_head_norm=hasattr(attention, "q_norm"),
            has_half_weights=dtype == torch.float16,
            threads=torch.get_num_threads(),
        )
        self._compilation = Compilation(self._shape)
        self._weights = [
            self._copy(layer, fused_linears(model, index, self._merger), dtype)
            for index, layer in enumerate(model.model.layers)
        ]
        if self._merger.remainder(weights).lora:
            self.close()
            raise UnsupportedError("part of the adapter cannot be merged")

    @property
    def status(self) -> str:
        if not self._weights:
            return "a lone row runs uncompiled"
        if self._compilation.is_running():
            return "compiling for a lone row"
        return (
            "a lone row runs compiled"
            if self._is_checked
            else "the next lone row tries compiled code"
        )

    def takes(self, chunks: list[Chunk]) -> bool:
        chunk = chunks[0]
        decodes_alone = len(chunks) == len(chunk.tokens) == 1 and chunk.wants_logits
        if not (decodes_alone and self._weights and chunk.end <= LONGEST_ROW):
            return False
        return not (self._compilation.is_running() or self._merger.remainder(chunk.weights).lora)

    def run(self, chunk: Chunk, cache: PagedCache, uncompiled: Callable[[], Tensor]) -> Tensor:
        """The first steps run both ways. If they differ, the compiled layer is not used again."""
        if self._layer and self._is_checked:
            return self._step(self._layer, chunk, cache)
        try:
            self._layer = self._layer or self._compilation.load()
            ours = self._step(self._layer, chunk, cache)
        except Exception as error:
            self._give_up(error)
            return uncompiled()
        theirs = uncompiled()  # last, so that its keys and values are the ones that stay
        if not (error_share := logit_error(ours, theirs)) <= self._tolerance:
            self._give_up(
                UnsupportedError(f"its logits differ by {error_share:.2g} of their spread")
            )
        elif chunk.start > BLOCK_SIZE:  # an earlier token says little about attention
            self._is_checked = True
            logger.info("A lone row runs compiled; its logits match to %.1g.", error_share)
        return theirs

    def close(self) -> None:
        self._weights = []
        self._compilation.stop()

    def _give_up(self, error: Exception) -> None:
        self.close()
        say_why_not(error)

    def _step(self, layer: CompiledLayer, chunk: Chunk, cache: PagedCache) -> Tensor:
        hidden, cos, sin = self._forward.begin(
            torch.tensor(chunk.tokens), torch.tensor([chunk.start])
        )
        windows = self._forward.windows
        places = {w: _place(chunk, cos.flatten(), sin.flatten(), w) for w in set(windows)}
        hidden = hidden[0]
        for weights, kv, window in zip(self._weights, cache.layers, windows, strict=True):
            [hidden] = layer([hidden, kv.keys, kv.values, *places[window], *weights])
        return self._forward.finish(hidden[None])

    def _copy(self, layer: Any, linears: Iterable[FusedLinear], dtype: torch.dtype) -> LayerWeights:
        shape = self._shape
        head_norm = head_norm_weight(layer.self_attn, (shape.heads, shape.kv_heads))
        if head_norm is None:
            head_norm = torch.ones(shape.heads + shape.kv_heads, shape.head_size)
        norms = layer.input_layernorm.weight, head_norm, layer.post_attention_layernorm.weight
        tensors = [norm.detach().float() for norm in norms]
        for linear in linears:
            bias = torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
            tensors += [linear.weight.to(dtype), bias.float()]
        return LayerWeights(*tensors)


def say_why_not(error: Exception) -> None:
    cause = str(error) if isinstance(error, UnsupportedError) else summary(error, 200)
    logger.info("A lone row will not run compiled, because %s.", cause)


def _place(chunk: Chunk, cos: Tensor, sin: Tensor, window: int | None) -> Place:
    earliest = max(0, chunk.end - (window or chunk.end))
    first, (last, offset) = earliest // BLOCK_SIZE, divmod(chunk.start, BLOCK_SIZE)
    seen = chunk.blocks[first : last + 1]
    table = torch.tensor(seen * 2 if len(seen) == 1 else seen)  # compiled sizes are at least 2
    visible = torch.zeros(len(table), BLOCK_SIZE, dtype=torch.float32)
    visible.view(-1)[earliest - first * BLOCK_SIZE : chunk.end - first * BLOCK_SIZE] = 1
    block = torch.tensor([chunk.blocks[last]])
    return Place(cos, sin, table, visible, block, torch.tensor([offset]))
