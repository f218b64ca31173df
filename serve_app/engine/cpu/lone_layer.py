"""One Llama layer for one token, written for PyTorch's compiler.

It imports nothing of serve_app, so a change elsewhere never makes a compiled library stale.
"""

import zipfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STREAMS = 4  # sums that run side by side, so that none waits for its own last addition


class Shape(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    scale: float
    epsilon: float
    has_head_norm: bool
    has_half_weights: bool
    threads: int


class Place(NamedTuple):
    """Where the token is. Layers with the same window share one."""

    cos: Tensor  # [head size]
    sin: Tensor  # [head size], its first half negated
    table: Tensor  # [blocks]: those that the token sees
    visible: Tensor  # [blocks, block size]: 1 or 0
    block: Tensor  # [1]: where its key and value go
    offset: Tensor  # [1]


class LayerWeights(NamedTuple):
    """Matrices are [outputs, inputs]. A missing bias is zeros."""

    attention_norm: Tensor
    head_norm: Tensor  # [heads + kv heads, head size]
    mlp_norm: Tensor
    query_key_value: Tensor
    query_key_value_bias: Tensor
    output: Tensor
    output_bias: Tensor
    gate_up: Tensor
    gate_up_bias: Tensor
    down: Tensor
    down_bias: Tensor


class LoneLayer(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape = shape

    def forward(self, hidden: Tensor, keys: Tensor, values: Tensor, *rest: Tensor) -> Tensor:
        """`hidden` is [width], and `keys` and `values` are a LayerCache's, which gains the token.

        The rest are the fields of a Place, then those of LayerWeights.
        """
        shape, count = self._shape, len(Place._fields)
        place, weights = Place(*rest[:count]), LayerWeights(*rest[count:])
        normed = self._norm(hidden, weights.attention_norm)
        fused = _product(weights.query_key_value, normed) + weights.query_key_value_bias
        turning, value = fused.view(-1, shape.head_size).split(shape.heads + shape.kv_heads)
        if shape.has_head_norm:
            turning = _stored(self._norm(turning, weights.head_norm))
        swapped = turning.unflatten(1, (2, -1)).flip(1).flatten(1)
        query, key = _stored(turning * place.cos + swapped * place.sin).split(shape.heads)
        keys[place.block, :, :, place.offset] = key[None]
        values[place.block * shape.block_size + place.offset] = value[None]

        attended = self._attend(query, keys, values, place)
        hidden = hidden + _product(weights.output, attended) + weights.output_bias
        normed = self._norm(hidden, weights.mlp_norm)
        gate, up = (_product(weights.gate_up, normed) + weights.gate_up_bias).chunk(2)
        gated = torch.nn.functional.silu(gate) * up
        return hidden + _product(weights.down, gated) + weights.down_bias

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return rows * (rows.square().mean(-1, keepdim=True) + self._shape.epsilon).rsqrt() * weight

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, place: Place) -> Tensor:
        """Tensors are [kv heads, heads of each, blocks, ...]. Unwritten slots may hold NaN."""
        shape = self._shape
        query = query.view(shape.kv_heads, -1, 1, shape.head_size, 1)
        scores = _stored(_fold(query * keys[place.table].transpose(0, 1)[:, None]).sum(3))
        scores = _stored(torch.where(place.visible > 0, scores * shape.scale, -torch.inf))
        shares = _stored((scores - scores.amax((2, 3), keepdim=True)).exp())[..., None]
        blocks = values.unflatten(0, (-1, shape.block_size))[place.table]
        terms = shares * blocks.permute(2, 0, 1, 3)[:, None]
        mixed = _stored(_fold(torch.where(shares == 0, 0, terms)).sum((2, 3)))
        return (mixed / shares.sum((2, 3))).flatten()


def _product(matrix: Tensor, vector: Tensor) -> Tensor:
    """A sum, because `@` would become a library call that cannot mix 16 and 32 bits."""
    vector = _stored(vector)
    return _stored(torch.cat([(part.float() * vector).sum(1) for part in matrix.chunk(_STREAMS)]))


def _fold(terms: Tensor) -> Tensor:
    """Shorter along the last dimension but one, with the same sum."""
    if terms.shape[-2] % _STREAMS:
        return terms
    first, *others = terms.chunk(_STREAMS, -2)
    return sum(others, first)


def _stored(tensor: Tensor) -> Tensor:
    """Computed once. Left alone, the compiler repeats the work inside each loop that reads it."""
    from torch._inductor.inductor_prims import force_stride_order

    stored: Tensor = force_stride_order(tensor, tensor.new_empty(tensor.shape).stride())
    return stored


def _example(shape: Shape) -> tuple[Tensor, Tensor, Tensor, Place, LayerWeights]:
    empty, size, pool, seen = torch.empty, shape.head_size, 20, 7
    dtype = torch.float16 if shape.has_half_weights else torch.float32
    products = [
        ((shape.heads + 2 * shape.kv_heads) * size, shape.width),
        (shape.width, shape.heads * size),
        (2 * shape.mlp_width, shape.width),
        (shape.width, shape.mlp_width),
    ]
    norms = empty(shape.width), empty(shape.heads + shape.kv_heads, size), empty(shape.width)
    linears = [t for sizes in products for t in (empty(sizes, dtype=dtype), empty(sizes[0]))]
    table, visible = torch.arange(seen), empty(seen, shape.block_size)
    return (
        empty(shape.width),
        empty(pool, shape.kv_heads, size, shape.block_size),
        empty(pool * shape.block_size, shape.kv_heads, size),
        Place(empty(size), empty(size), table, visible, torch.arange(1), torch.arange(1)),
        LayerWeights(*norms, *linears),
    )


def compile_layer(shape: Shape) -> bytes:
    """A shared library."""
    torch.set_num_threads(shape.threads)
    hidden, keys, values, place, weights = _example(shape)
    example = (hidden, keys, values, *place, *weights)
    sizes: Any = torch.export.ShapesCollection()
    pool, seen = torch.export.Dim("pool", min=2), torch.export.Dim("seen", min=2)
    sizes[keys], sizes[values] = {0: pool}, {0: shape.block_size * pool}
    sizes[place.table] = sizes[place.visible] = {0: seen}
    options = {
        "cpp.vec_isa_ok": True,  # trying each instruction set takes longer than the layer does
        "cpp.enable_floating_point_contract_flag": "fast",
        "aot_inductor.precompile_headers": False,
        "assert_indirect_indexing": False,
        "compile_threads": 1,
    }
    program = torch.export.export(LoneLayer(shape), example, dynamic_shapes=sizes)
    built = torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
    with zipfile.ZipFile(built) as package:
        [name] = (name for name in package.namelist() if name.endswith(".so"))
        return package.read(name)
