"""An encoder's attention in plain PyTorch. Each row attends by itself."""

from typing import cast

from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from serve_app.engine.kernels.contract import QueryKeyValue
from serve_app.engine.model.batch import Batch


def attend_within_rows(
    heads: QueryKeyValue, batch: Batch, scale: float, mask: Tensor | None
) -> Tensor:
    query, key, value = (each.transpose(0, 1)[None] for each in heads)
    if mask is None and _has_flash_attention(query, key, value):
        edges = batch.edges.int()
        longest = batch.longest_chunk
        return cast(Tensor, varlen_attn(*heads, edges, edges, longest, longest, scale=scale))
    out = value.new_empty(batch.size, query.shape[1], value.shape[3])
    for span in batch.spans:
        length = span.stop - span.start
        out[span] = scaled_dot_product_attention(
            query[:, :, span],
            key[:, :, span],
            value[:, :, span],
            None if mask is None else mask[..., :length, :length],
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )[0].transpose(0, 1)
    return out


def _has_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """It takes all rows in one launch."""
    if not query.is_cuda or not query.shape == key.shape == value.shape or query.shape[3] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, False))
