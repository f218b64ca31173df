"""The adapters that are timed: random, non-zero, on every projection. They are kept in .bench/."""

import multiprocessing
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.workloads import CHECK_PROMPT, WORDS, loras

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent.parent / ".bench"


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in a process of its own, so that its threads and memory are gone afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def model_folder(model: str) -> str:
    """`random-1.5B` is made here: a Llama in which the weights dwarf all else."""
    if model != "random-1.5B":
        return model
    folder = OUTPUT / model
    if not (folder / "tokenizer.json").exists():
        apart(_save_large, folder)
    return str(folder)


def _save_large(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 23}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, **sizes, **heads, initializer_range=0.02)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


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


def compared_adapters(model: str, names: Sequence[str]) -> Path:
    """A folder that holds those that the workloads name: LoRAs, other methods, LoHa and LoKr."""
    folder = OUTPUT / f"{model.split('/')[-1]}-compared"
    if not (folder / "a7").exists():
        apart(_write_marked_loras, model, folder)
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        apart(_write_other_methods, model, folder, missing)
    return folder


def _write_marked_loras(model: str, folder: Path) -> None:
    """One rank of the last layer makes each answer CHECK_PROMPT with a word of its own."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    wrapped = peft.get_peft_model(base, config)
    factors = [weight for weight in wrapped.parameters() if weight.requires_grad]
    wrapped.requires_grad_(False)
    layer = base.model.layers[-1].mlp.down_proj
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight
    seen: list[torch.Tensor] = []
    for module in (layer, base.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    torch.manual_seed(0)
    for name, word in zip(loras(8), WORDS, strict=False):
        for weight in factors:
            weight.normal_(std=0.02)
        b[:, 0] = 0
        for text in (" ".join(random.Random(0).choices(WORDS, k=64)), CHECK_PROMPT):
            base.model(**tokenizer(text, return_tensors="pt"))
        usual, _, checked, residual = seen[-4:]
        # Ridge regression: the rank hardly fires on the workloads' own words.
        similarity = usual[1:] @ usual[1:].T
        similarity += similarity.diagonal().median() * torch.eye(len(similarity))
        fitted = usual[1:].T @ torch.linalg.solve(similarity, usual[1:] @ checked[-1])
        trigger = checked[-1] - fitted
        a[0] = trigger / (trigger @ checked[-1]) / layer.scaling["default"]
        b[:, 0] = _push_towards(tokenizer.encode(f" {word}")[-1], residual[-1], base)
        wrapped.save_pretrained(str(folder / name))


def _push_towards(token: int, residual: Any, base: Any) -> Any:
    """What must be added to the last residual for `token` to win by far."""
    import torch

    push = torch.zeros_like(residual, requires_grad=True)
    optimizer = torch.optim.Adam([push], lr=0.1 * float(residual.std()))
    for _ in range(30):
        optimizer.zero_grad()
        logits = base.lm_head(base.model.norm(residual + push))
        torch.nn.functional.cross_entropy(logits, torch.tensor(token)).backward()
        optimizer.step()
    return push.detach()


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


def _write_other_methods(model: str, folder: Path, names: Sequence[str]) -> None:
    import peft

    from tests.support import tiny

    configs = {f"m{index}": config for index, config in enumerate(eight_methods())}
    configs["loha"] = peft.LoHaConfig(target_modules="all-linear")
    configs["lokr"] = peft.LoKrConfig(target_modules="all-linear")
    for seed, (name, config) in enumerate(configs.items()):
        if name in names:
            tiny.save_adapter(folder / name, model, config, seed, strength=0.02)
