"""Write a Llama with SmolLM2's tokenizer, and its LoRAs (float16), in llama.cpp's format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from serve_app.files.locate import locate


def export(model: str, target: Path, weights: str) -> None:
    """Beside `target` lie the folders a0, a1 and so on. They become a0.gguf and so on."""
    artifact = locate(model)
    config = AutoConfig.from_pretrained(artifact.folder)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)

    def paired(module: str, rows: torch.Tensor) -> torch.Tensor:
        """llama.cpp rotates neighbouring dimensions, where transformers rotates the two halves."""
        if not module.endswith(("q_proj", "k_proj")):
            return rows
        order = torch.arange(len(rows)).view(-1, 2, config.head_dim // 2).mT.flatten()
        return rows[order]

    for folder in target.parent.glob("a?"):
        with _writing(folder.with_suffix(".gguf")) as file:
            alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
            file.add_type(gguf.GGUFType.ADAPTER)
            file.add_string(gguf.Keys.Adapter.TYPE, "lora")
            file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
            for key, tensor in load_file(folder / "adapter_model.safetensors").items():
                module, _, rest = key.removeprefix("base_model.model.").partition(".lora_")
                side = rest[0].lower()
                rows = paired(module, tensor) if side == "b" else tensor
                file.add_tensor(f"{names[module]}.weight.lora_{side}", rows.half().numpy())

    with _writing(target) as file:
        _describe(file, config, artifact.folder)
        for key, tensor in load_file(artifact.weight_files[0]).items():
            module = key.removesuffix(".weight")
            kind = gguf.GGMLQuantizationType[_type_of(module, tensor, weights)]
            data = gguf.quantize(paired(module, tensor).float().numpy(), kind)
            file.add_tensor(f"{names[module]}.weight", data, raw_dtype=kind)


def _type_of(module: str, tensor: torch.Tensor, weights: str) -> str:
    if tensor.ndim == 1:
        return "F32"
    # llama-quantize also keeps the head in more bits.
    return "Q8_0" if weights == "Q4_0" and "layers" not in module else weights


def _describe(file: gguf.GGUFWriter, config: AutoConfig, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = range(len(tokenizer))
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    facts = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(list(ids)),
        "token_types": [
            gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in ids
        ],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": config.bos_token_id,
        "eos_token_id": config.eos_token_id,
        "add_bos_token": False,
    }
    for name, value in facts.items():
        getattr(file, f"add_{name}")(value)


@contextmanager
def _writing(path: Path) -> Iterator[gguf.GGUFWriter]:
    file = gguf.GGUFWriter(path, "llama")
    yield file
    for part in ("header", "kv_data", "tensors"):
        getattr(file, f"write_{part}_to_file")()
    file.close()
