"""Compare the continuous engine's logits with PEFT's: the base at start-up, an adapter at load."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, LinearChange
from serve_app.adapters.peft.lowering import base_adapter, lower, why_never_batched
from serve_app.base.linears import inner_linears, linear_shape
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.continuous import sequence as batching
from serve_app.engine.model.runner import Model, Runner, RunnerLimits
from serve_app.engine.tasks.generate import raise_if_fatal
from serve_app.errors import UnsupportedError, summary

# The error allowed, as a share of the logits' spread. A wrong mask or adapter gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_QUANTIZED_TOLERANCE = 0.25  # 8-bit picks its outlier columns from the whole batch
_RANK = 4
# For each row, where its chunk ends in each step. Together they cover a prefill in two chunks, a
# block boundary, decoding beside a prefill, decoding alone, and a CUDA graph on new inputs.
_CHUNK_ENDS = ((20, 37, 38, 39), (31, 32, 33, 34), (9, 10, 11, 12))
_COMPARED_IN_A_CHUNK = 6


@dataclass(frozen=True)
class _Case:
    adapter: Adapter
    tokens: list[int]
    chunk_ends: Sequence[int]
    logits: Tensor  # PEFT's, [tokens, vocabulary]


class StartupProbe:
    """Three rows of random tokens: two with random LoRAs, and one of the bare base."""

    @torch.no_grad()
    def __init__(self, base: PreTrainedModel) -> None:
        self._base = base
        random, bare = torch.Generator().manual_seed(0), base_adapter(base)
        shapes = {name: linear_shape(module) for name, module in inner_linears(base).items()}
        config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=list(shapes))
        with warnings.catch_warnings(action="ignore"):
            reference = get_peft_model(make_view(base), config).eval()

        self._cases = []
        for index, (ends, strength) in enumerate(zip(_CHUNK_ENDS, (0.1, 0, 0.1), strict=True)):
            linears = {}
            for name, (inputs, outputs) in shapes.items():
                a = torch.randn(_RANK, inputs, generator=random) / inputs**0.5
                b = torch.randn(outputs, _RANK, generator=random) * strength
                layer = reference.get_base_model().get_submodule(name)
                layer.lora_A["default"].weight.copy_(a)
                layer.lora_B["default"].weight.copy_(b)
                linears[name] = LinearChange(a, b)
            tokens = torch.randint(bare.vocabulary_size, [ends[-1]], generator=random).tolist()
            adapter = replace(bare, digest=f"probe {index}", linears=linears) if strength else bare
            self._cases.append(_Case(adapter, tokens, ends, _logits(reference, tokens)))

    def check(self, model: Model) -> float:
        """The error that `model` makes. Raises UnsupportedError if it is too large."""
        # A short prompt cannot show a wrong window, so the windows are compared with the config.
        config, specs = self._base.config.get_text_config(), model.decoder.attention_specs
        if len(specs) != config.num_hidden_layers:
            raise UnsupportedError("not all of its layers use transformers' attention interface")
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(specs)
        windows = [window if kind == "sliding_attention" else None for kind in kinds]
        if windows != [spec.window or None for spec in specs]:
            raise UnsupportedError("it applies its sliding window through the mask alone")
        return _compare(model, self._base, self._cases, graphs=True)


def lower_and_check(whole: Adapter, base: PreTrainedModel, model: Model) -> tuple[Adapter, str]:
    """The fastest form of an adapter that matches PEFT, and a phrase that describes it.

    It may be called while the engine runs. Raises UnsupportedError if no form matches.
    """
    reference: Any = whole.model
    if reason := why_never_batched(vars(reference.active_peft_config)):
        raise UnsupportedError(reason)

    def attempt(formulas: bool) -> tuple[Adapter, str]:
        adapter = lower(whole, base, formulas)
        error = _compare(model, base, list(_cases_of(adapter, reference)), graphs=False)
        how = "lowered into the batched kernels"
        if adapter.layers:
            how = f"run by segment, with PEFT's own layer in {len(adapter.layers)} modules"
        return adapter, f"it is {how}, and its logits match PEFT's to {error:.1g}"

    try:
        return attempt(formulas=True)
    except Exception as error:
        problem = reason_for(error)
    try:
        adapter, description = attempt(formulas=False)
    except Exception as error:
        raise UnsupportedError(reason_for(error)) from None
    return adapter, f"{description}; once lowered, {problem}"


def reason_for(error: Exception) -> str:
    """Why a probe failed, as a phrase that can follow 'because'."""
    raise_if_fatal(error)
    is_ours = isinstance(error, UnsupportedError)
    return str(error) if is_ours else f"the probe raised {summary(error, 200)}"


def _cases_of(adapter: Adapter, reference: Any) -> Iterator[_Case]:
    """Random tokens, around some that only this adapter treats specially."""
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(adapter.vocabulary_size, [10], generator=random).tolist()
    tokens[4:4] = adapter.invocation
    tokens[2:2] = adapter.embedding.ids[-2:].tolist() if adapter.embedding else []
    for task in {0, len(adapter.tasks) - 1} if adapter.tasks else [None]:
        inputs = {} if task is None else {"task_ids": torch.tensor([task], device=reference.device)}
        logits = _logits(reference, tokens, **inputs)
        yield _Case(adapter.for_task(task), tokens, (len(tokens) - 1, len(tokens)), logits)


@torch.no_grad()
def _logits(reference: Any, tokens: list[int], **inputs: Tensor) -> Tensor:
    ids = torch.tensor([tokens], device=reference.device)
    with CopyOnWrite(reference):  # PaCA's layers write into the weights that the engine reads
        output = reference(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)
    logits: Tensor = output.logits[0, -len(tokens) :].float()
    return logits


def _compare(model: Model, base: PreTrainedModel, cases: Sequence[_Case], graphs: bool) -> float:
    """Run the cases side by side, on a KV cache of their own."""
    each = max(blocks_for(case.adapter.virtual_tokens + len(case.tokens)) for case in cases)
    blocks = list(reversed(range(each * len(cases))))
    limits = RunnerLimits(len(blocks), len(cases), each * BLOCK_SIZE, 2 * len(cases), 2**62)
    runner = Runner(model, limits)
    if graphs:
        runner.warm_up(len(cases))
    rows = [_chunks(case, blocks[index * each :][:each]) for index, case in enumerate(cases)]
    got, expected = list[Tensor](), list[Tensor]()
    for step in zip_longest(*rows):
        work = [(case, chunk) for case, chunk in zip(cases, step, strict=True) if chunk]
        got += runner.run([chunk for _, chunk in work])
        for case, chunk in work:
            end = chunk.end - case.adapter.virtual_tokens
            expected += case.logits[end - chunk.outputs : end]
    theirs = torch.stack(expected)
    agree, error = logits_agree(torch.stack(got)[:, : theirs.shape[1]], theirs, base)
    if not agree:
        raise UnsupportedError(f"its logits differ from PEFT's by {error:.2g} of their spread")
    return error


def logits_agree(ours: Tensor, theirs: Tensor, base: PreTrainedModel) -> tuple[bool, float]:
    """Whether two [rows, vocabulary] results differ only by rounding, and by how much."""
    errors = (ours - theirs).std(-1) / theirs.std(-1)
    error = float(errors.mean().maximum(errors.max() / 3))  # a mean would hide one wrong row
    is_quantized = getattr(base, "is_quantized", False)
    return error <= (_QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE[base.dtype]), error


def _chunks(case: _Case, blocks: list[int]) -> Iterator[batching.Chunk]:
    sequence, virtual = batching.Sequence(case.adapter, case.tokens), case.adapter.virtual_tokens
    sequence.blocks = blocks
    for end in case.chunk_ends:
        while left := virtual + end - sequence.computed:
            chunk = sequence.next_chunk(left)
            sequence.computed = chunk.end
            real_tokens = max(0, min(len(chunk.tokens), chunk.end - virtual))
            yield replace(chunk, outputs=min(real_tokens, _COMPARED_IN_A_CHUNK))
