"""What `benchmarks.gpu` times. Each part yields names and milliseconds."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.fixtures import eight_methods
from benchmarks.machine import best_seconds, read_bytes_per_s
from benchmarks.steps import Steps
from benchmarks.workloads import SAMPLING
from serve_app.adapters.adapter import base_adapter
from serve_app.adapters.heads.kinds import Embedder
from serve_app.base.experts import stacked_experts
from serve_app.base.lazy import weight_bytes
from serve_app.base.load import load_base
from serve_app.base.towers import remove_towers
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.engine.images.reader import ImageReader
from serve_app.engine.options import EngineOptions
from serve_app.engine.process import release_freed_memory
from serve_app.engine.tasks.pooling import Embed
from serve_app.engine.tasks.row import Row
from serve_app.events import Failure, Start
from serve_app.files.locate import locate
from tests.support import tiny
from tests.support.bare import adapter_of, started

_ROWS = 16
_MANY_ROWS = 128
_ADAPTERS = 8
_STEPS = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Each is a default config, which has a real model's widths, with these changes.
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen3_5": ("qwen3_5_text", {"num_hidden_layers": 8, "vocab_size": 32000}),
    "qwen3_moe": ("qwen3_moe", {"num_hidden_layers": 4, "vocab_size": 32000}),
}

Timings = Iterator[tuple[str, float]]


def _from_disk(family: str, folder: Path, small: bool, quantization: str | None = None) -> Any:
    """As a replica loads it. The parts of one run share the saved model."""
    saved = folder / family
    if not saved.exists():
        _random_model(family, small).save_pretrained(saved)
        release_freed_memory()
    return load_base(locate(str(saved)), int(DEVICE == "cuda"), "auto", quantization).model


def _random_model(family: str, small: bool) -> Any:
    if small:
        return tiny.make_model(family, max_position_embeddings=2048)
    kind, changes = _MODELS[family]
    with torch.device(DEVICE):
        config = AutoConfig.for_model(kind, **changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _lora(model: Any) -> peft.LoraConfig:
    if stacked_experts(model):
        return tiny.lora_on_experts(model)
    return tiny.lora(r=16, lora_alpha=32, target_modules=tiny.linear_targets(model))


def _lowered(engine: Any, model: Any, config: Any, seed: int) -> Any:
    if getattr(config, "init_lora_weights", None) == "pissa":
        config.init_lora_weights = "pissa_niter_2"  # a full SVD of every layer takes minutes
    view = make_view(model)
    with CopyOnWrite(view), torch.device(model.device):
        trained = tiny.trained(view, config, seed, 0.002)
    return engine.model.modules.pack(adapter_of(trained, model))


def _started(model: Any, context: int) -> tuple[Any, list[Any]]:
    kv_tokens = max(2 * context, 512 * _MANY_ROWS)
    options = EngineOptions(context, max_rows=_MANY_ROWS, kv_tokens=kv_tokens, speculation=False)
    engine = started(model, options)
    print(f"Continuous engine: {engine.reason}. Memory {engine.limits.memory_plan}.", flush=True)
    return engine, [_lowered(engine, model, _lora(model), seed) for seed in range(_ADAPTERS)]


def _usual_steps(timer: Steps) -> Timings:
    yield "one row decoding", timer.decode_ms(1)
    yield "16 rows decoding", timer.decode_ms(_ROWS)
    yield "128 rows decoding", timer.decode_ms(_MANY_ROWS)
    yield "a prompt of 200 tokens beside 16 rows", timer.prompt_ms(200, beside_rows=_ROWS)
    yield "a prompt of 2,000 tokens", timer.prompt_ms(2000)


def dense(folder: Path, small: bool) -> Timings:
    model = _from_disk("mistral", folder, small)
    yield (
        "reading the weights once",
        1000 * weight_bytes(model) / read_bytes_per_s(DEVICE),
    )
    longest = 2048 if small else 32768
    engine, loras = _started(model, 2 * longest)
    timer = Steps(engine, loras, _STEPS)
    yield from _usual_steps(timer)
    yield "one row of the base decoding", Steps(engine, [base_adapter(model)], _STEPS).decode_ms(1)
    yield "128 rows decoding, the card's own time", timer.card_ms(_MANY_ROWS)
    with mock.patch.object(engine.model.kernels, "runs_late", False):
        yield "128 rows decoding, without the overlap", timer.decode_ms(_MANY_ROWS)
    yield "16 rows sampling", timer.decode_ms(_ROWS, do_sample=True, **SAMPLING)
    for tokens in (longest // 4, longest):
        yield f"a prompt of {tokens:,} tokens", timer.prompt_ms(tokens, repeats=1)
    yield f"one row decoding after {longest:,} tokens", timer.decode_ms(1, longest)
    yield "a one-token prompt", timer.first_token_ms(loras[0], 1)
    engine.forget(loras[0])
    yield "the same, with its adapter not on the card", timer.first_token_ms(loras[0], 1)
    methods = [_lowered(engine, model, each, seed) for seed, each in enumerate(eight_methods())]
    yield "16 rows of 8 methods decoding", Steps(engine, methods, _STEPS).decode_ms(_ROWS)


def usual(family: str, quantization: str | None = None) -> Callable[[Path, bool], Timings]:
    def part(folder: Path, small: bool) -> Timings:
        model = _from_disk(family, folder, small, quantization)
        return _usual_steps(Steps(*_started(model, 8192), _STEPS))

    return part


def padded_peft(folder: Path, small: bool) -> Timings:
    model = _from_disk("mistral", folder, small)
    config = _lora(model)
    config.task_type = "CAUSAL_LM"
    with torch.device(model.device):
        adapted = peft.get_peft_model(model, config, "a0")
        for index in range(1, _ADAPTERS):
            adapted.add_adapter(f"a{index}", config)
    prompts = torch.randint(3, 300, (_ROWS, 180), device=model.device)
    names = {"adapter_names": [f"a{index % _ADAPTERS}" for index in range(_ROWS)]}
    for name, ids, mixed in (("one row", prompts[:1], {}), ("16 rows", prompts, names)):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}

        def generate(count: int, inputs: dict[str, Any] = inputs | mixed) -> object:
            return adapted.eval().generate(**inputs, max_new_tokens=count, min_new_tokens=count)

        long, short = (best_seconds(lambda n=count: generate(n), 1) for count in (_STEPS + 1, 1))
        yield f"{name} decoding", 1000 * (long - short) / _STEPS


def encoder(folder: Path, small: bool) -> Timings:
    """BERT-base, with eight LoRAs."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 96} if small else {}
    AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).save_pretrained(folder / "bert")
    model = load_base(locate(str(folder / "bert")), int(DEVICE == "cuda")).model
    engine = started(model, EngineOptions(context_length=512))
    print(f"Continuous engine: {engine.reason}.", flush=True)
    config = tiny.lora(r=16, target_modules=["query", "key", "value", "dense"])
    trained = (
        tiny.trained(make_view(model), config, n, 0.02, "FEATURE_EXTRACTION")
        for n in range(_ADAPTERS)
    )
    loras = [engine.model.modules.pack(adapter_of(each, model)) for each in trained]

    def embed(count: int) -> None:
        for index in range(count):
            task = Embed(
                head=Embedder(poolings=["mean"]), prompt_tokens=0, dimensions=None, normalizes=True
            )
            start = Start("", 64, None)
            adapter = loras[index % _ADAPTERS]
            engine.add(
                Row(
                    id=str(index),
                    adapter=adapter,
                    prompt=[*range(1000, 1064)],
                    task=task,
                    start=start,
                )
            )
        while engine.stats().waiting:
            for event in engine.step():
                if isinstance(event, Failure):
                    raise event.error

    yield "one text of 64 tokens", 1000 * best_seconds(lambda: embed(1), 5)
    yield "256 texts of 64 tokens", 1000 * best_seconds(lambda: embed(256), 3)


def image(folder: Path, small: bool) -> Timings:
    """Gemma 3's tower, before a language model of one layer."""
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    tower |= {"num_hidden_layers": 0 if small else 27, "image_size": 896, "patch_size": 14}
    text = {"num_hidden_layers": 1, "vocab_size": 1000}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=tower, image_token_index=9
    )
    with torch.device(DEVICE):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    towers = remove_towers(model)
    reader = ImageReader(model)
    ids = [5, *[9] * config.mm_tokens_per_image, 6]
    inputs = {"pixel_values": torch.randn(1, 3, 896, 896)}
    inputs["token_type_ids"] = (torch.tensor([ids]) == 9).long()
    yield "an image of 896 x 896", 1000 * best_seconds(lambda: reader.spans(ids, inputs, towers), 3)
