"""What the hooks know of the step that is running, and how they find its tokens in a tensor."""

import threading
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from serve_app.engine.cache.storage import Cache
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.modules import AdaptableModules


class Step(threading.local):
    """Each thread has its own, since a loading adapter is checked while the engine runs."""

    batch: Batch
    cache: Cache
    embeddings: Tensor
    aligned_heads: Mapping[str, list[int]] = MappingProxyType({})
    """By the name of their module, the heads whose attention weights are wanted."""
    alignments: list[Tensor]
    """Those weights. The batch then has a single chunk."""

    def __init__(self, modules: AdaptableModules, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations between the kernels."""
        self.modules = modules
        self.kernels = modules.kernels
        self.dtype = dtype

    def lines(self, x: Tensor) -> Tensor:
        """As the kernels take it. Tokens must be the first axis of `x` that is longer than 1."""
        return x.reshape(self.batch.size, -1).to(self.kernels.dtype).contiguous()

    def returned(self, out: Tensor, x: Tensor) -> Tensor:
        """A kernel's result for `x`, in the dtype that the model goes on with."""
        return out.to(torch.promote_types(self.dtype, x.dtype))

    def token_axis(self, x: Tensor) -> int:
        """The axis along which `x` has the tokens. It is 0 for [tokens * heads, size]."""
        # The last axis of activations is their width. That of ids is the tokens.
        axes = range(x.ndim - 1 if x.is_floating_point() else x.ndim)
        fitting = [axis for axis in axes if x.shape[axis] == self.batch.size]
        # Heads may be as many as tokens, but tokens lie outermost in memory.
        return max(fitting, key=x.stride, default=0)
