"""The adapters that are timed: random, non-zero, on every projection. They are kept in .bench/."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent.parent / ".bench"


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in a process of its own, so that its threads and memory are gone afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tiny_model() -> str:
    folder = OUTPUT / "tiny"
    if not folder.exists():
        apart(_save_tiny, folder)
    return str(folder)


def _save_tiny(folder: Path) -> None:
    from tests.support.tiny import save_model

    save_model(folder)


def adapter_folder(
    model: str, count: int = 8, rank: int = 16, targets: str | list[str] = "all-linear"
) -> Path:
    """A folder that holds a0, a1 and so on."""
    folder = OUTPUT / f"{model.split('/')[-1]}-{count}-of-rank-{rank}"
    if not (folder / f"a{count - 1}").exists():
        apart(_write_adapters, model, folder, count, rank, targets)
    return folder


def _write_adapters(model: str, folder: Path, count: int, rank: int, targets: Any) -> None:
    import peft
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
    wrapped = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    shapes = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    torch.manual_seed(0)
    for index in range(count):
        config.save_pretrained(str(folder / f"a{index}"))
        tensors = {name: 0.02 * torch.randn_like(tensor) for name, tensor in shapes.items()}
        save_file(tensors, folder / f"a{index}" / "adapter_model.safetensors")


def methods_folder(model: str) -> Path:
    """A folder that holds a0 to a7, each of another kind."""
    folder = OUTPUT / f"{model.split('/')[-1]}-methods"
    if not (folder / "a7").exists():
        apart(_write_methods, model, folder)
    return folder


def eight_methods() -> list[Any]:
    import peft

    from tests.support import tiny

    variants = [
        {},
        {"use_dora": True},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": list(range(3, 11))},
        {"r": 64, "lora_alpha": 64},
    ]
    loras = [tiny.lora(**{"r": 16, "lora_alpha": 32, **variant}) for variant in variants]
    return [*loras, peft.IA3Config(), peft.PromptTuningConfig(num_virtual_tokens=16)]


def _write_methods(model: str, folder: Path) -> None:
    from tests.support import tiny

    for index, config in enumerate(eight_methods()):
        tiny.save_adapter(folder / f"a{index}", model, config, seed=index, strength=0.02)
