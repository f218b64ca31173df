"""transformers' own attention masks, computed only where they are read.

A whole mask has the square of a step's tokens in it, and we need small parts.
"""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from serve_app.engine.process import register_mask
from serve_app.private.transformers import set_attention

LAZY_MASKS = "peft_serve_lazy_masks"


class LazyMask:
    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments

    def part(self, queries: range, keys: range) -> Tensor:
        """[queries, keys], true where a query sees a key."""
        place = {
            "q_offset": queries.start,
            "q_length": len(queries),
            "kv_offset": keys.start,
            "kv_length": len(keys),
            "attention_mask": None,
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        mask: Tensor = sdpa_mask(**self._arguments | place)[0, 0]
        return mask

    def sees(self, query: int, key: int) -> bool:
        return bool(self.part(range(query, query + 1), range(key, key + 1)))


def make_masks_lazy(config: PreTrainedConfig) -> None:
    """Its model then also calls the attention function that is registered as LAZY_MASKS."""
    register_mask(LAZY_MASKS, LazyMask)
    set_attention(config, LAZY_MASKS)
