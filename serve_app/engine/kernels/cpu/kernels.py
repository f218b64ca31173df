"""The kernels' contract on a CPU: float32 activations and sums, on weights in the model's dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from serve_app.base.linears import linear_shape
from serve_app.engine.cache.specs import LayerCache
from serve_app.engine.kernels.cpu import attention, elementwise, product, sampling, target
from serve_app.engine.kernels.cpu.launches import float_argument, queue
from serve_app.engine.kernels.cpu.packing import KINDS, Panels, pack
from serve_app.engine.kernels.plain.kernels import Draw, Kernels, Recorder, Rotary
from serve_app.engine.kernels.weights import MAX_PARTS, Linear, Norm, Product, address
from serve_app.engine.model.batch import Batch

_WORTH_AMX = 64
_LARGEST_GRAPH = 32  # with more tokens, Python's share of a step is small


class _PackedProduct:
    def __init__(self, panels: Panels, modules: Sequence[nn.Module], unpacked: Product) -> None:
        self.panels, self.arguments = panels, panels.arguments()
        self._inputs = linear_shape(modules[0])[0]
        self._outputs = sum(linear_shape(module)[1] for module in modules)
        self._unpacked = unpacked
        # oneDNN multiplies bfloat16 on the CPU's matrix unit, which our vector code cannot match.
        self._has_amx = target.HAS_AMX and panels.kind == target.PAIRS and panels.scales is None

    def is_faster_for(self, tokens: int) -> bool:
        return tokens < _WORTH_AMX or not self._has_amx

    def __call__(self, x: Tensor) -> Tensor:
        tokens, threads = x.shape[0], torch.get_num_threads()
        if not self.is_faster_for(tokens):
            return self._unpacked(x)
        x, out = x.view(tokens, self._inputs).contiguous(), x.new_empty(tokens, self._outputs)
        scratch = queue.scratch(product.scratch_floats(tokens, self._inputs, 0, threads))
        no_adapters, shape = (0,) * 5, (self._inputs, self._outputs, 0, 0)
        queue.launch(
            product.project, out, x, tokens, scratch, *no_adapters, *shape, *self.arguments
        )
        return out


class CpuKernels(Kernels):
    tile_tokens = target.ROWS

    def __init__(self, dtype: torch.dtype, packs: bool) -> None:
        """Packed weights are a second copy, since PEFT still needs the first."""
        super().__init__(dtype, torch.device("cpu"))
        self.name = "CPU kernels" + ("" if packs else " on unpacked weights")
        self.dtype = torch.float32
        self.free_tokens = 8 if target.LANES == 16 else 4
        self.packs, self._kind = packs, KINDS[dtype]

    def product(self, modules: Sequence[nn.Module]) -> Product:
        unpacked = super().product(modules)
        panels = pack(modules, self.model_dtype) if self.packs else None
        return _PackedProduct(panels, modules, unpacked) if panels else unpacked

    def graph_sizes(self, most_tokens: int) -> list[int]:
        return list(range(1, min(most_tokens, _LARGEST_GRAPH) + 1))

    def recorder(self) -> Recorder:
        return queue.record

    @contextmanager
    def queued(self) -> Iterator[None]:
        queue.defers = True
        try:
            yield
        finally:
            queue.defers = False
            queue.run()

    def synchronize(self) -> None:
        queue.run()

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        tokens, threads, base = batch.size, torch.get_num_threads(), linear.product
        if isinstance(base, _PackedProduct) and base.is_faster_for(tokens):
            out, panels = queue.activation(tokens, sum(linear.widths)), base.arguments
        else:
            queue.run()
            out, panels = base(self.scale_inputs(x, linear, batch)), product.NO_PANELS
        rank, widths = batch.largest_rank, (*linear.widths, 0, 0)[:MAX_PARTS]
        scratch = queue.scratch(product.scratch_floats(tokens, linear.inputs, rank, threads))
        queue.launch(
            *(product.project, out, x, tokens, scratch),
            *(batch.tiles, batch.tile_count, rank, linear.index, self._kind),
            *(linear.inputs, *widths, *panels),
        )
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out, width = queue.activation(*x.shape), norm.weight.shape[0]
        queue.launch(
            *(elementwise.norm, out, x, add, batch.tiles, batch.tile_count, norm.index),
            *(norm.weight, width, x.shape[1] // width, float_argument(norm.epsilon)),
        )
        return out

    def rotary(self, frequencies: Tensor, scale: float, batch: Batch) -> Rotary:
        half = frequencies.shape[0]
        cos, sin = (queue.activation(batch.size, 2 * half) for _ in range(2))
        arguments = (batch.positions, batch.size, frequencies, half, float_argument(scale))
        queue.launch(elementwise.rotary, cos, sin, *arguments)
        return cos, sin

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, rotary: Rotary | None) -> Tensor:
        spec, (cos, sin) = cache.spec, rotary or (None, None)
        out = queue.activation(batch.size, spec.heads * spec.head_size)
        rows = self.tile_tokens * spec.heads // spec.kv_heads
        floats = attention.scratch_floats(rows, spec.head_size, batch.table_width)
        scratch = queue.scratch(torch.get_num_threads() * floats)
        queue.launch(
            *(attention.attend, out, qkv, cos, sin, cache.keys, cache.values, scratch, floats),
            *(batch.positions, batch.kv_blocks, batch.tables, batch.table_width),
            *(batch.query_tiles, batch.query_tile_count),
            *(self._kind, spec.heads, spec.kv_heads, spec.head_size, float_argument(spec.scale)),
            *(spec.window or 0, float_argument(spec.softcap or 0)),
        )
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = queue.activation(tokens, width)
        queue.launch(elementwise.swiglu, out, gate_up, tokens, width)
        return out

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> list[tuple[int, Tensor | None]]:
        rows, width = scores.shape
        states = [
            torch.empty(sampling.STATE_WORDS, dtype=torch.int32) if draw.temperature else None
            for draw in draws
        ]
        settings = [
            (
                min(draw.vocabulary_size, width),
                *map(float_argument, (draw.temperature, draw.top_p, draw.min_p)),
                *(draw.seed % 2**32, address(draw.random_state), address(state)),
            )
            for draw, state in zip(draws, states, strict=True)
        ]
        tokens, floats = torch.empty(rows, dtype=torch.int64), sampling.scratch_floats(width)
        queue.launch(
            *(sampling.sample, tokens, scores.contiguous(), rows, width, torch.tensor(settings)),
            *(queue.scratch(torch.get_num_threads() * floats), floats),
        )
        return list(zip(tokens.tolist(), states, strict=True))
