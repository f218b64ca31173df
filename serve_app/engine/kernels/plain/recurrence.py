"""The convolution and the recurrence in plain PyTorch, run by run, in float32."""

import torch
from torch import Tensor

from serve_app.engine.kernels.contract import LENGTH_EPSILON, Convolution, Recurrence
from serve_app.engine.model.batch import Batch


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
    taps = len(convolution.weight)
    saves = batch.saves.tolist()
    out = torch.empty_like(x)
    for first, count, source in batch.runs.view(-1, 3).tolist():
        inputs = torch.cat([states[source], x[first : first + count]])
        windows = inputs.unfold(0, taps, 1)
        out[first : first + count] = (windows * convolution.weight.T).sum(-1) + convolution.bias
        for seen, line in enumerate(saves[first : first + count], start=1):
            if line:
                states[line] = inputs[seen : seen + taps - 1]
    return out


def recur(inputs: Recurrence, states: Tensor, batch: Batch) -> Tensor:
    spec = inputs.spec
    query = _for_each_head(inputs.query, inputs)
    key = _for_each_head(inputs.key, inputs)
    if spec.is_delta_rule:
        query = _of_unit_length(query) * spec.key_size**-0.5
        key = _of_unit_length(key)
    value = inputs.value.float().view(batch.size, spec.heads, 1, spec.value_size)
    decay = inputs.log_decay.exp()[..., None, None]
    strength = inputs.strength[..., None, None]
    states = states[..., : spec.value_size]
    saves = batch.saves.tolist()
    out = torch.empty_like(value)
    for first, count, source in batch.runs.view(-1, 3).tolist():
        state = states[source]
        for token in range(first, first + count):
            state = state * decay[token]
            update = value[token] - key[token] @ state if spec.is_delta_rule else value[token]
            state = state + key[token].mT * (strength[token] * update)
            out[token] = query[token] @ state
            if saves[token]:
                states[saves[token]] = state
    return out.flatten(1)


def _for_each_head(vectors: Tensor, inputs: Recurrence) -> Tensor:
    """[tokens, heads, 1, key size]"""
    spec = inputs.spec
    by_key_head = vectors.float().view(-1, spec.key_heads, 1, spec.key_size)
    return by_key_head.repeat_interleave(spec.heads // spec.key_heads, dim=1)


def _of_unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()
