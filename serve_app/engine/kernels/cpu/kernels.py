"""The kernels' contract on a CPU: float32 activations and sums, on weights in the model's dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.kernels.contract import (
    Activation,
    Convolution,
    Draw,
    Drawn,
    QueryKeyValue,
    Recorder,
    Recurrence,
    Rotary,
)
from serve_app.engine.kernels.cpu import (
    attention,
    elementwise,
    encoder_attention,
    experts,
    product,
    recurrence,
    sampling,
    target,
)
from serve_app.engine.kernels.cpu.launches import float_argument, new_activation, queue
from serve_app.engine.kernels.cpu.panels import Matrix
from serve_app.engine.kernels.cpu.products import InPanels, PanelProduct, pack_experts, pack_product
from serve_app.engine.kernels.cpu.replay.recorder import CpuRecorder
from serve_app.engine.kernels.cpu.replay.tracing import NotReplayableError
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.kernels.weights import (
    MAX_PARTS,
    ExpertLinear,
    ExpertWeights,
    HeldExperts,
    Linear,
    Norm,
    Product,
    Projection,
    address,
)
from serve_app.engine.model.batch import Batch, TileSizes
from serve_app.engine.model.routing import Routing

_NO_MATRIX = torch.zeros(len(Matrix._fields), dtype=torch.int64, device="cpu")


class CpuKernels(PlainKernels):
    tile_sizes = TileSizes(
        of_an_adapter=target.ROWS, of_a_chunk=target.ROWS, of_a_source=target.ROWS
    )

    def __init__(self, dtype: torch.dtype, packs: bool, replays: bool = True) -> None:
        """Packing needs room for a second copy of the weights, until the first is freed.

        A replay cannot hold the collectives of several ranks.
        """
        super().__init__(dtype, torch.device("cpu"))
        self.name = "CPU kernels" if packs else "CPU kernels on unpacked weights"
        self.dtype = torch.float32
        self.free_tokens = 8 if target.LANES == 16 else 4
        self.chains_terms = packs
        self._packs = packs
        self._replays = replays
        self._kind = target.KINDS_OF_DTYPES[dtype]

    def product(self, modules: Sequence[nn.Module]) -> Product:
        packed = pack_product(modules, self.model_dtype) if self._packs else None
        return packed or super().product(modules)

    def recorder(self) -> Recorder | None:
        return CpuRecorder() if self._replays else None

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
        base = linear.product
        if isinstance(base, PanelProduct) and base.runs_in_our_kernel(batch.size):
            out = new_activation(batch.size, sum(linear.widths))
            self._project(x, out, linear, batch, base.matrix, base.bias)
            return out
        if queue.record:  # PyTorch would scale the inputs as the recorded batch's adapters do
            raise NotReplayableError(linear.names)
        queue.run()
        return super().project(x, linear, batch)

    def apply_terms(self, x: Tensor, out: Tensor, linear: Projection, batch: Batch) -> None:
        self._project(x, out, linear, batch, _NO_MATRIX, bias=None)

    def _project(
        self,
        x: Tensor,
        out: Tensor,
        linear: Projection,
        batch: Batch,
        matrix: Tensor,
        bias: Tensor | None,
    ) -> None:
        first_width, second_width, third_width = (*linear.widths, 0, 0)[:MAX_PARTS]
        threads = torch.get_num_threads()
        floats = product.scratch_floats(batch.size, linear.inputs, batch.largest_rank, threads)
        arguments = product.ProjectArguments(
            out=out,
            x=x,
            tokens=batch.size,
            scratch=queue.scratch(floats),
            inputs=linear.inputs,
            first_width=first_width,
            second_width=second_width,
            third_width=third_width,
            tiles=batch.tiles,
            tile_count=batch.tile_count,
            largest_rank=batch.largest_rank,
            linear_index=linear.index,
            adapter_kind=self._kind,
            threads=threads,
            matrix=matrix,
            bias=bias,
            runs=batch.runs,
            run_count=batch.run_count,
            token_runs=batch.token_runs,
        )
        queue.launch(product.project, arguments)

    def stack(self, weights: ExpertWeights) -> HeldExperts:
        packed = pack_experts(weights, self.model_dtype) if self._packs else None
        return packed or weights

    def project_experts(
        self, x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch
    ) -> Tensor:
        panels = linear.weights
        if not isinstance(panels, InPanels):
            return super().project_experts(x, linear, routing, batch)
        lines = x.shape[0]
        [count] = linear.stack
        [outputs] = linear.widths
        threads = torch.get_num_threads()
        floats = experts.scratch_floats(lines, linear.inputs, batch.largest_rank, count, threads)
        out = new_activation(lines, outputs)
        arguments = experts.ExpertArguments(
            out=out,
            x=x,
            lines=lines,
            scratch=queue.scratch(floats),
            inputs=linear.inputs,
            outputs=outputs,
            experts=count,
            starts=routing.starts,
            adapter_tables=routing.adapter_tables,
            largest_rank=batch.largest_rank,
            linear_index=linear.index,
            adapter_kind=self._kind,
            threads=threads,
            matrix=panels.matrix,
            bias=panels.bias,
        )
        queue.launch(experts.project_experts, arguments)
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out = new_activation(*x.shape)
        width = norm.weight.shape[0]
        arguments = elementwise.NormArguments(
            out=out,
            x=x,
            add=add,
            tiles=batch.tiles,
            tile_count=batch.tile_count,
            norm_index=norm.index,
            weight=norm.weight,
            width=width,
            per_token=x.shape[1] // width,
            epsilon=float_argument(norm.epsilon),
        )
        queue.launch(elementwise.norm, arguments)
        return out

    def rotary(self, frequencies: Tensor, scale: float, batch: Batch) -> Rotary:
        half = frequencies.shape[0]
        arguments = elementwise.RotaryArguments(
            cos=new_activation(batch.size, 2 * half),
            sin=new_activation(batch.size, 2 * half),
            positions=batch.positions,
            tokens=batch.size,
            frequencies=frequencies,
            half=half,
            scale=float_argument(scale),
        )
        queue.launch(elementwise.rotary, arguments)
        return arguments.cos, arguments.sin

    def attend(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        rotary: Rotary | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        spec = cache.spec
        cos, sin = rotary or (None, None)
        out = new_activation(batch.size, spec.heads * spec.value_size)
        rows = self.tile_sizes.of_a_chunk * spec.heads // spec.kv_heads
        widest = max(spec.head_size, spec.value_size)
        floats = attention.scratch_floats(rows, widest, batch.table_width)
        if spec.is_latent:
            floats += attention.latent_scratch_floats(rows, spec.value_size)
        arguments = attention.AttendArguments(
            out=out,
            qkv=qkv,
            cos=cos,
            sin=sin,
            keys=cache.keys,
            values=cache.values,
            scratch=queue.scratch(torch.get_num_threads() * floats),
            scratch_stride=floats,
            positions=batch.positions,
            kv_blocks=batch.kv_blocks[cache.table],
            tables=batch.tables[cache.table],
            table_width=batch.table_width,
            tiles=batch.query_tiles,
            tile_count=batch.query_tile_count,
            kind=self._kind,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            size=spec.head_size,
            value_size=spec.value_size,
            writes=int(not spec.source),
            is_latent=int(spec.is_latent),
            scale=float_argument(spec.scale),
            is_cross=int(spec.is_cross),
            sinks=sinks,
            bias=bias,
            distances=0 if bias is None else bias.shape[1],
            window=spec.window or 0,
            is_chunked=int(spec.is_chunked),
            softcap=float_argument(spec.softcap or 0),
        )
        queue.launch(attention.attend, arguments)
        return out

    def attend_within_rows(
        self, heads: QueryKeyValue, batch: Batch, scale: float, mask: Tensor | None
    ) -> Tensor:
        tokens, head_count, size = heads[0].shape
        are_alike = all(each.shape == heads[0].shape for each in heads)
        is_a_window = mask is not None and mask.dtype == torch.bool
        if is_a_window or not are_alike:
            return super().attend_within_rows(heads, batch, scale, mask)
        query, key, value = (_with_dense_tokens(each.float()) for each in heads)
        rows = len(batch.chunks)
        threads = torch.get_num_threads()
        longest = batch.longest_chunk
        sizes = (tokens, rows, longest, head_count, size)
        bias = None
        if mask is not None:
            bias = mask[..., :longest, :longest].expand(1, head_count, longest, longest)
            bias = bias.float().contiguous()
        out = new_activation(tokens, head_count * size)
        arguments = encoder_attention.Arguments(
            out=out,
            query=query,
            key=key,
            value=value,
            query_stride=query.stride(0),
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            bias=bias,
            edges=batch.edges,
            rows=rows,
            longest=longest,
            heads=head_count,
            size=size,
            scale=float_argument(scale),
            scratch=queue.scratch(encoder_attention.scratch_floats(*sizes, threads)),
            threads=threads,
        )
        queue.launch(encoder_attention.attend_within_rows, arguments)
        return out.view_as(query).to(heads[0].dtype)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        taps, channels = convolution.weight.shape
        out = new_activation(batch.size, channels)
        arguments = recurrence.ConvolveArguments(
            out=out,
            x=x,
            tokens=batch.size,
            channels=channels,
            taps=taps,
            weight=convolution.weight,
            bias=convolution.bias,
            states=states,
            runs=batch.runs,
            token_runs=batch.token_runs,
            saves=batch.saves,
        )
        queue.launch(recurrence.convolve, arguments)
        return out

    def recur(self, inputs: Recurrence, states: Tensor, batch: Batch) -> Tensor:
        spec = inputs.spec
        threads = torch.get_num_threads()
        floats = recurrence.scratch_floats(batch.size, spec.key_heads, spec.key_size, threads)
        out = new_activation(batch.size, spec.heads * spec.value_size)
        arguments = recurrence.RecurArguments(
            out=out,
            query=inputs.query,
            key=inputs.key,
            value=inputs.value,
            log_decay=inputs.log_decay,
            strength=inputs.strength,
            tokens=batch.size,
            heads=spec.heads,
            key_heads=spec.key_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            is_delta_rule=int(spec.is_delta_rule),
            states=states,
            state_columns=states.shape[-1],
            runs=batch.runs,
            run_count=batch.run_count,
            saves=batch.saves,
            scratch=queue.scratch(floats),
            threads=threads,
        )
        queue.launch(recurrence.recur, arguments)
        return out

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        tokens = gate_up.shape[0]
        width = gate_up.shape[1] // 2
        linear, cubic = map(float_argument, activation.value)
        out = new_activation(tokens, width)
        arguments = elementwise.GateArguments(
            out=out, gate_up=gate_up, tokens=tokens, width=width, linear=linear, cubic=cubic
        )
        queue.launch(elementwise.gate, arguments)
        return out

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> Drawn:
        rows, width = scores.shape
        states = [
            torch.empty(sampling.STATE_WORDS, dtype=torch.int32) if draw.temperature else None
            for draw in draws
        ]
        settings = [_draw_settings(*pair, width) for pair in zip(draws, states, strict=True)]
        floats = sampling.scratch_floats(width)
        arguments = sampling.SampleArguments(
            tokens=torch.empty(rows, dtype=torch.int64),
            scores=scores.contiguous(),
            rows=rows,
            width=width,
            settings=torch.tensor(settings),
            scratch=queue.scratch(torch.get_num_threads() * floats),
            scratch_stride=floats,
        )
        queue.launch(sampling.sample, arguments)
        return Drawn(arguments.tokens, states)


def _with_dense_tokens(heads: Tensor) -> Tensor:
    """Each token's heads lie together. There may be a gap before the next token's."""
    return heads if heads[0].is_contiguous() else heads.contiguous()


def _draw_settings(draw: Draw, new_state: Tensor | None, width: int) -> tuple[int, ...]:
    """One row's settings, in the order that the sampling kernel lists."""
    return (
        min(draw.vocabulary_size, width),
        float_argument(draw.temperature),
        float_argument(draw.top_p),
        float_argument(draw.min_p),
        draw.seed % 2**32,
        address(draw.random_state),
        address(new_state),
    )
