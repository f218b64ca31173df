"""Check at start-up that the continuous engine's logits are those of transformers + PEFT."""

import warnings
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.artifacts.plain_lora import LowRank, linear_shapes
from serve_app.artifacts.views import make_view
from serve_app.engine.forward import UnsupportedError
from serve_app.engine.row import Weights
from serve_app.engine.runner import Runner
from serve_app.engine.scheduler import Chunk
from serve_app.engine.tolerance import QUANTIZED_TOLERANCE, TOLERANCE, logit_error

PROBE_BLOCKS = 6
_RANK = 4
# For each row, where its chunk ends in each step. Together they cover a prefill in two chunks, a
# block boundary, decoding beside a prefill, decoding alone, and a CUDA graph on new inputs.
_CHUNK_ENDS = ((20, 37, 38, 39), (31, 32, 33, 34), (9, 10, 11, 12))


@dataclass(frozen=True)
class _Case:
    weights: Weights
    tokens: list[int]
    logits: Tensor  # [tokens, vocabulary]


class Probe:
    """Three rows of random tokens: two with random adapters, and one of the bare base."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        quantized = getattr(model, "is_quantized", False)
        self._tolerance = QUANTIZED_TOLERANCE if quantized else TOLERANCE[model.dtype]
        self._config = model.config.get_text_config()
        self._random = torch.Generator().manual_seed(0)
        shapes = linear_shapes(model)
        config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=list(shapes))
        with warnings.catch_warnings(action="ignore"):
            reference = get_peft_model(make_view(model), config).eval()

        self._cases = []
        for index, (ends, strength) in enumerate(zip(_CHUNK_ENDS, (0.1, 0, 0.1), strict=True)):
            lora = {}
            for name, (inputs, outputs) in shapes.items():
                a = torch.randn(_RANK, inputs, generator=self._random) / inputs**0.5
                b = torch.randn(outputs, _RANK, generator=self._random) * strength
                layer = reference.get_base_model().get_submodule(name)
                layer.lora_A["default"].weight.copy_(a)
                layer.lora_B["default"].weight.copy_(b)
                lora[name] = LowRank(a, b, 1.0)
            size = self._config.vocab_size
            tokens = torch.randint(size, (1, ends[-1]), generator=self._random)
            logits = reference(input_ids=tokens.to(model.device), use_cache=False).logits[0]
            weights = Weights(f"probe {index}", lora if strength else {})
            self._cases.append(_Case(weights, tokens[0].tolist(), logits.float()))

    def check(self, runner: Runner) -> float:
        """The error that `runner` makes. Raises UnsupportedError if it is too large."""
        got, expected = [], []
        for step in range(len(_CHUNK_ENDS[0])):
            chunks = []
            for index, (case, ends) in enumerate(zip(self._cases, _CHUNK_ENDS, strict=True)):
                start, end = (0, *ends)[step : step + 2]
                blocks = [2 * index + 1, 2 * index]
                chunks.append(Chunk(case.weights, case.tokens[start:end], start, blocks, True))
                expected.append(case.logits[end - 1])
            got.append(runner.run(chunks).float())
            self._check_layers(runner)
        error = logit_error(torch.cat(got), torch.stack(expected))
        if not error <= self._tolerance:
            raise UnsupportedError(f"its logits differ from PEFT's by {error:.2g} of their spread")
        return error

    def _check_layers(self, runner: Runner) -> None:
        """What a short prompt cannot show."""
        config, specs = self._config, runner.attention_specs
        if len(specs) != config.num_hidden_layers:
            raise UnsupportedError("not all of its layers use transformers' attention interface")
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(specs)
        windows = [window if kind == "sliding_attention" else None for kind in kinds]
        if windows != [spec.window or None for spec in specs]:
            raise UnsupportedError("it applies its sliding window through the mask alone")
