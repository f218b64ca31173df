"""The kernels' contract on a CPU: float32 activations and sums, on weights in the model's dtype."""

import threading
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serve_app.artifacts.linears import linear_shape
from serve_app.engine.kernels.batch import Batch
from serve_app.engine.kernels.cache import LayerCache
from serve_app.engine.kernels.cpu import attention, elementwise, product, sampling, target
from serve_app.engine.kernels.cpu.packing import KINDS, Panels, pack
from serve_app.engine.kernels.cpu.team import float_argument
from serve_app.engine.kernels.plain import Draw, Kernels, Rotary
from serve_app.engine.kernels.weights import MAX_PARTS, Linear, Norm, Product, address

_WORTH_THREADS = 2**14  # an elementwise kernel with fewer values ends before a thread would start
_WORTH_AMX = 64


class _Scratch(threading.local):
    """Memory for a kernel's intermediate results."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)

    def __call__(self, floats: int) -> int:
        if floats > self._memory.shape[0]:
            self._memory = torch.empty(floats, dtype=torch.float32)
        return self._memory.data_ptr()


_scratch = _Scratch()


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
        scratch = _scratch(product.scratch_floats(tokens, self._inputs, 0, threads))
        no_adapters = (0,) * 5
        product.project(
            *(threads, x.data_ptr(), x.data_ptr(), out.data_ptr(), tokens, scratch, *no_adapters),
            *(self._inputs, self._outputs, 0, 0, *self.arguments),
        )
        return out


class CpuKernels(Kernels):
    tile_tokens = target.ROWS

    def __init__(self, dtype: torch.dtype, packs: bool) -> None:
        """Packed weights are a second copy, since PEFT still needs the first."""
        super().__init__(dtype, torch.device("cpu"))
        self.name = "CPU kernels" + ("" if packs else " on unpacked weights")
        self.dtype = torch.float32
        self.free_tokens = target.ROWS
        self.packs, self._kind = packs, KINDS[dtype]

    def product(self, modules: Sequence[nn.Module]) -> Product:
        unpacked = super().product(modules)
        panels = pack(modules, self.model_dtype) if self.packs else None
        return _PackedProduct(panels, modules, unpacked) if panels else unpacked

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        tokens, threads, base = batch.size, torch.get_num_threads(), linear.product
        scaled = self.scale_inputs(x, linear, batch) if batch.scales_inputs else x
        if isinstance(base, _PackedProduct) and base.is_faster_for(tokens):
            out, panels = x.new_empty(tokens, sum(linear.widths)), base.arguments
        else:
            out, panels = base(scaled), product.NO_PANELS
        rank, widths = batch.largest_rank, (*linear.widths, 0, 0)[:MAX_PARTS]
        scratch = _scratch(product.scratch_floats(tokens, linear.inputs, rank, threads))
        product.project(
            *(threads, x.data_ptr(), scaled.data_ptr(), out.data_ptr(), tokens, scratch),
            *(batch.tiles.data_ptr(), batch.tile_count, rank, linear.index, self._kind),
            *(linear.inputs, *widths, *panels),
        )
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out, width = torch.empty_like(x), norm.weight.shape[0]
        elementwise.norm(
            *(_threads_for(x), x.data_ptr(), address(add), out.data_ptr()),
            *(batch.tiles.data_ptr(), batch.tile_count, norm.index, norm.weight.data_ptr()),
            *(width, x.shape[1] // width, float_argument(norm.epsilon)),
        )
        return out

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, rotary: Rotary | None) -> Tensor:
        spec, threads, (cos, sin) = cache.spec, torch.get_num_threads(), rotary or (None, None)
        out = qkv.new_empty(batch.size, spec.heads * spec.head_size)
        rows = self.tile_tokens * spec.heads // spec.kv_heads
        floats = attention.scratch_floats(rows, spec.head_size, batch.table_width)
        attention.attend(
            *(threads, qkv.data_ptr(), out.data_ptr(), address(cos), address(sin)),
            *(cache.keys.data_ptr(), cache.values.data_ptr(), _scratch(threads * floats), floats),
            *(batch.positions.data_ptr(), batch.kv_blocks.data_ptr(), batch.tables.data_ptr()),
            *(batch.table_width, batch.query_tiles.data_ptr(), batch.query_tile_count),
            *(self._kind, spec.heads, spec.kv_heads, spec.head_size, float_argument(spec.scale)),
            *(spec.window or 0, float_argument(spec.softcap or 0)),
        )
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        elementwise.swiglu(_threads_for(out), gate_up.data_ptr(), out.data_ptr(), tokens, width)
        return out

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> list[tuple[int, Tensor | None]]:
        scores, (rows, width) = scores.contiguous(), scores.shape
        states = [
            torch.empty(sampling.STATE_WORDS, dtype=torch.int32) if draw.temperature else None
            for draw in draws
        ]
        settings, tokens = array("q"), array("q", [0] * rows)
        for draw, state in zip(draws, states, strict=True):
            settings.append(min(draw.vocabulary_size, width))
            settings.extend(map(float_argument, (draw.temperature, draw.top_p, draw.min_p)))
            settings.extend((draw.seed % 2**32, address(draw.random_state), address(state)))
        threads, floats = torch.get_num_threads() if rows > 1 else 1, sampling.scratch_floats(width)
        sampling.sample(
            *(threads, scores.data_ptr(), rows, width, settings.buffer_info()[0]),
            *(tokens.buffer_info()[0], _scratch(threads * floats), floats),
        )
        return list(zip(tokens, states, strict=True))


def _threads_for(tensor: Tensor) -> int:
    """All or one: OpenMP ends the threads that a smaller team leaves out."""
    return torch.get_num_threads() if tensor.numel() >= _WORTH_THREADS else 1
