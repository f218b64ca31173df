"""Choose how each part of a step attends: Triton over the pages, or PyTorch's own attention."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.specs import AttentionSpec
from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.kernels.contract import Rotary
from serve_app.engine.kernels.gpu import attention
from serve_app.engine.kernels.plain.attention import attend_to_chunk, is_plainly_causal
from serve_app.engine.model.batch import Batch

PROMPT_TILE = 64
MOST_SPLITS = 64
"""A decoding row's context is shared among programs. The fewer the rows, the more each gets."""
LEAST_SPLIT_BLOCKS = 4
_LEAST_SPLITS = 4
_WANTED_PROGRAMS = 1024
_MERGED_VALUES = 8192  # by one program
_SMALLEST_DOT = 16
_HEAD_TILE = 16
_USUAL_HEAD_BYTES = 256
_MOST_QUERIES = 128  # in one program with such heads: their sums must fit in its registers
_WORTH_SDPA = 256
"""Tokens in a chunk that repay copying its context out of the pages, and a dozen launches."""


@dataclass(frozen=True)
class _Tiling:
    """One program's share. Wider heads take smaller ones, to fit in shared memory."""

    tokens: int
    heads: int
    keys: int
    stages: int


def attend(
    qkv: Tensor,
    cache: LayerCache,
    batch: Batch,
    rotary: Rotary | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    has_tensor_cores: bool,
) -> Tensor:
    spec = cache.spec
    if not spec.source:
        _rotate_and_store(qkv, cache, batch, rotary)
    out = qkv.new_empty(batch.size, spec.heads * spec.value_size)
    if batch.decoding:
        wanted = max(_LEAST_SPLITS, _WANTED_PROGRAMS // (batch.decoding * spec.kv_heads))
        shape = (batch.decoding, spec.heads, min(wanted, MOST_SPLITS))
        parts = qkv.new_empty(*shape, spec.value_size, dtype=torch.float32)
        log_totals = parts.new_empty(shape)
        tiling = _tiling(spec, qkv.dtype, 1, has_tensor_cores)
        _attend_tiles(qkv, cache, batch, sinks, bias, tiling, parts, log_totals)
        # A graph's spare rows leave nonsense in `out`, which the prompts then overwrite.
        _merge(parts, log_totals, out)
    if not batch.has_prompts:
        return out
    if bias is None and _prefers_sdpa(spec, batch, sinks is not None, has_tensor_cores):
        queries = qkv[:, : spec.heads * spec.head_size].unflatten(1, (spec.heads, -1))
        for index in range(batch.decoding, len(batch.chunks)):
            span = batch.spans[index]
            out[span] = attend_to_chunk(queries[span], cache, batch, index, sinks).flatten(1)
    else:
        tiling = _tiling(spec, qkv.dtype, PROMPT_TILE, has_tensor_cores)
        _attend_tiles(qkv, cache, batch, sinks, bias, tiling, out, log_totals=None)
    return out


def _prefers_sdpa(
    spec: AttentionSpec, batch: Batch, has_sinks: bool, has_tensor_cores: bool
) -> bool:
    """It is launched for each chunk, so a graph cannot hold it."""
    if batch.is_recorded:
        return False
    prompts = batch.chunks[batch.decoding :]
    mean_tokens = (batch.size - batch.decoding) / len(prompts)
    if not has_tensor_cores:  # for Triton, that is: PyTorch does use those of a T4
        return mean_tokens >= _SMALLEST_DOT and not (spec.softcap or has_sinks)
    longest = max(chunk.end for chunk in prompts)
    return mean_tokens >= _WORTH_SDPA and is_plainly_causal(spec, longest, has_sinks)


def _main_size(spec: AttentionSpec) -> int:
    """A latent's rotary part is multiplied apart. With it, padding would double the size."""
    return spec.value_size if spec.is_latent else spec.head_size


def _padded(size: int) -> int:
    return max(_SMALLEST_DOT, int(next_power_of_2(size)))


def _tiling(
    spec: AttentionSpec, dtype: torch.dtype, tokens: int, has_tensor_cores: bool
) -> _Tiling:
    wideness = cdiv(_padded(_main_size(spec)) * dtype.itemsize, _USUAL_HEAD_BYTES)
    is_very_wide = wideness > 2
    queries = _MOST_QUERIES // wideness if has_tensor_cores and not is_very_wide else _SMALLEST_DOT
    tokens = min(tokens, queries)
    heads = min(next_power_of_2(spec.heads // spec.kv_heads), queries // tokens)
    return _Tiling(
        tokens=tokens,
        heads=max(heads, _SMALLEST_DOT // tokens),
        keys=_SMALLEST_DOT if is_very_wide else BLOCK_SIZE,
        stages=max(1, 4 - wideness),
    )


def _attend_tiles(
    qkv: Tensor,
    cache: LayerCache,
    batch: Batch,
    sinks: Tensor | None,
    bias: Tensor | None,
    tiling: _Tiling,
    out: Tensor,
    log_totals: Tensor | None,
) -> None:
    """With `log_totals`, the single tokens over their split contexts. Otherwise the prompts."""
    spec = cache.spec
    group = spec.heads // spec.kv_heads
    head_parts = cdiv(group, tiling.heads)
    if log_totals is None:
        tiles = range(batch.decoding, batch.query_tile_count)
        grid = (len(tiles), spec.kv_heads * head_parts * PROMPT_TILE // tiling.tokens, 1)
    else:
        tiles = range(batch.decoding)
        grid = (len(tiles), spec.kv_heads * head_parts, log_totals.shape[2])
    attention.attention_kernel[grid](
        qkv=qkv,
        keys=cache.keys,
        values=cache.values,
        outputs=out,
        log_totals=out if log_totals is None else log_totals,  # which is then not written
        sinks=qkv if sinks is None else sinks,  # which is then not read
        bias=qkv if bias is None else bias,  # likewise
        distances=0 if bias is None else bias.shape[1],
        tiles=batch.query_tiles,
        positions=batch.positions,
        tables=batch.tables[cache.table],
        first_tile=tiles.start,
        table_width=batch.table_width,
        scale=spec.scale,
        qkv_width=qkv.shape[1],
        kv_heads=spec.kv_heads,
        group=group,
        size=spec.head_size,
        padded_size=_padded(_main_size(spec)),
        padded_rotary_size=_padded(spec.head_size - spec.value_size) if spec.is_latent else 0,
        value_size=spec.value_size,
        padded_value_size=_padded(spec.value_size),
        token_tile=tiling.tokens,
        head_tile=tiling.heads,
        head_parts=head_parts,
        key_tile=tiling.keys,
        block_size=BLOCK_SIZE,
        window=spec.window or 0,
        is_chunked=spec.is_chunked,
        has_sinks=sinks is not None,
        softcap=spec.softcap or 0.0,
        splits=grid[2],
        is_split=log_totals is not None,
        least_split=LEAST_SPLIT_BLOCKS,
        num_stages=tiling.stages,
        num_warps=8 if tiling.tokens >= PROMPT_TILE else 4,
    )


def _rotate_and_store(qkv: Tensor, cache: LayerCache, batch: Batch, rotary: Rotary | None) -> None:
    spec = cache.spec
    cos, sin = rotary or (qkv, qkv)  # which are then not read
    attention.rotate_and_store_kernel[batch.size, cdiv(spec.heads + spec.kv_heads, _HEAD_TILE)](
        qkv=qkv,
        cos=cos,
        sin=sin,
        keys=cache.keys,
        values=cache.values,
        kv_blocks=batch.kv_blocks[cache.table],
        kv_offsets=batch.kv_offsets,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        size=spec.head_size,
        padded_half=next_power_of_2(spec.head_size // 2),
        value_size=spec.value_size,
        padded_value_size=next_power_of_2(spec.value_size),
        head_tile=_HEAD_TILE,
        block_size=BLOCK_SIZE,
        rotates=rotary is not None,
        is_latent=spec.is_latent,
    )


def _merge(parts: Tensor, log_totals: Tensor, out: Tensor) -> None:
    rows, heads, splits, size = parts.shape
    head_tile = min(max(1, _MERGED_VALUES // (MOST_SPLITS * next_power_of_2(size))), _HEAD_TILE)
    attention.merge_kernel[rows, cdiv(heads, head_tile)](
        parts=parts,
        log_totals=log_totals,
        outputs=out,
        heads=heads,
        size=size,
        padded_size=next_power_of_2(size),
        head_tile=head_tile,
        splits=splits,
        most_splits=MOST_SPLITS,
    )
