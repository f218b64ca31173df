"""Time random models of several families, each with about 100M weights for a token.

It runs in process, in bfloat16, with eight LoRAs of rank 16. Each family takes turns with a Llama,
since machines drift. Its share of Llama's speed is corrected for the weights that a token uses.
"""

import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import clients
from benchmarks.fixtures import DEFAULT_MODEL, OUTPUT, apart
from benchmarks.record import Figures
from benchmarks.workloads import WORKLOADS
from serve_app import EndpointHandler

_SEEDS = itertools.count(1)  # new words each time, so that no prompt is in the cache
_EXPERTS = 16
_CHOSEN = 4
_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def _mostly(kind: str) -> dict[str, list[str]]:
    return {"layer_types": [kind, kind, kind, "full_attention"] * 3}


FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 128},
    "gemma4_text": {
        **_mostly("sliding_attention"),
        "sliding_window": 128,
        "global_head_dim": 128,
        "num_kv_shared_layers": 4,
        "vocab_size_per_layer_input": 49152,
        "hidden_size_per_layer_input": 32,
    },
    "qwen3_5_text": {
        **_mostly("linear_attention"),
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "lfm2": {**_mostly("conv"), "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {
        **_mostly("linear_attention"),
        "mamba_n_heads": 24,
        "mamba_d_state": 128,
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
    },
    "qwen3_moe": {
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _CHOSEN,
        "moe_intermediate_size": 512,
    },
}


def _save(family: str, folder: Path) -> None:
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SIZES | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder / "base")
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    read = sum(size for name, size in sizes.items() if "embed_tokens_per_layer" not in name)
    in_experts = sum(size for name, size in sizes.items() if ".experts." in name)
    weights = {"for_a_token": read - in_experts * (1 - _CHOSEN / _EXPERTS), "for_a_step": read}

    stacked = ["experts.gate_up_proj", "experts.down_proj"] if in_experts else None
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if in_experts else "all-linear"
    lora = peft.LoraConfig("CAUSAL_LM", r=16, target_modules=targets, target_parameters=stacked)
    tuned = peft.get_peft_model(model, lora)
    for index in range(8):
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.02)
        tuned.save_pretrained(str(folder / f"a{index}"), save_embedding_layers=False)
    (folder / "weights.json").write_text(json.dumps(weights))


def saved(family: str) -> Path:
    folder = OUTPUT / "families" / family
    if not (folder / "weights.json").exists():
        apart(_save, family, folder)
    return folder


def serving(family: str, engine: str) -> EndpointHandler:
    folder = saved(family)
    adapters = {f"a{index}": str(folder / f"a{index}") for index in range(8)}
    return EndpointHandler(folder / "base", adapters=adapters, speculation=False, engine=engine)


def _speed(handler: EndpointHandler, workload: str, requests: int) -> float:
    cut = replace(WORKLOADS[workload], requests=requests)
    return clients.in_process(handler.host, cut, next(_SEEDS))["tokens_per_s"]


def _weights(family: str) -> dict[str, float]:
    weights: dict[str, float] = json.loads((saved(family) / "weights.json").read_text())
    return weights


def families(
    names: str = ",".join(list(FAMILIES)[1:]), requests: int = 16, rounds: int = 2, padded: int = 0
) -> Iterator[Figures]:
    """With `padded`, both engines are also timed on so many requests."""
    with serving("llama", "continuous") as llama:
        for family in names.split(","):
            with serving(family, "continuous") as handler:
                figures = {"family": family}
                for workload, count in (("mixed", requests), ("solo", max(1, requests // 8))):
                    figures[workload] = _beside(llama, handler, family, workload, count, rounds)
                if padded:
                    with serving(family, "padded") as slow:
                        figures["continuous_and_padded"] = [
                            _speed(each, "mixed", padded) for each in (handler, slow)
                        ]
            yield figures


def _beside(
    llama: EndpointHandler,
    handler: EndpointHandler,
    family: str,
    workload: str,
    requests: int,
    rounds: int,
) -> Figures:
    correction = _weights(family)["for_a_token"] / _weights("llama")["for_a_token"]
    order = [handler, llama]
    speeds = []
    shares = []
    for _ in range(rounds):
        measured = {each: _speed(each, workload, requests) for each in order}
        order.reverse()
        speeds.append(measured[handler])
        shares.append(measured[handler] / measured[llama] * correction)
    return {"tokens_per_s": statistics.mean(speeds), "shares_of_llama": shares}
