"""How far two ways of computing the same logits may differ."""

import torch
from torch import Tensor

# The error allowed, as a share of the logits' spread. A wrong mask or adapter gives about 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
QUANTIZED_TOLERANCE = 0.25  # 8-bit picks its outlier columns from the whole batch


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """Both are [rows, vocabulary]."""
    errors = (ours - theirs).std(-1) / theirs.std(-1)
    return float(errors.mean().maximum(errors.max() / 3))  # a mean would hide one wrong row
