"""Read what sentence-transformers saves beside a model: its stages, prompts and limits."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, normalize

from serve_app.adapters.heads.kinds import (
    POOLINGS,
    Classifier,
    Embedder,
    Head,
    InputRules,
    Stage,
    token_scorer,
)
from serve_app.errors import LoadError, listed, summary
from serve_app.files.sources import optional_json, parse_json, read_json
from serve_app.known_keys import Harmless, always, unapplied, when
from serve_app.messages import Activation

_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": "sigmoid", "Identity": "none"}
_VECTOR = "sentence_embedding"
_LOADING = always(
    """trust_remote_code torch_dtype dtype attn_implementation device_map use_fast padding_side
    cache_dir token revision local_files_only subfolder use_cache"""
)
_KNOWN_KEYS: dict[str, tuple[str, Harmless]] = {
    "model": (
        "prompts default_prompt_name similarity_fn_name truncate_dim activation_fn",
        always("model_type __version__ keep_in_fp32_modules requirements"),
    ),
    "Transformer": (
        """max_seq_length query_length document_length do_lower_case modality_config
        processing_kwargs tokenizer_args processor_kwargs model_args model_kwargs config_args
        config_kwargs""",
        always("transformer_task module_output_name unpad_inputs backend"),
    ),
    "tokenizer": ("model_max_length", _LOADING),
    "loading": ("", _LOADING),
    "processing": ("common text chat_template", always("image audio video")),
    "text": ("truncation max_length", always("padding padding_side return_tensors")),
    "Pooling": (
        " ".join(["pooling_mode include_prompt", *_OLD_POOLING_KEYS]),
        always("embedding_dimension word_embedding_dimension"),
    ),
    "stage": (
        "module_input_name module_output_name activation_function use_residual",
        always("in_features out_features bias dimension dropout"),
    ),
    "LogitScore": ("true_token_id false_token_id", when(["causal_logits"], "module_input_name")),
}
"""For each kind of config, the keys that are applied, and those that change nothing."""


@dataclass(frozen=True)
class SentenceFiles:
    head: Head | None
    """None for a cross-encoder whose head is its model's own."""
    rules: InputRules
    activation: str | None
    """The class that turns a cross-encoder's logit into its score."""


def read_sentence_files(folder: Path, device: torch.device) -> SentenceFiles | None:
    try:
        return _read(folder, device)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"The sentence-transformers files in {folder} cannot be used ({summary(error)}). "
            "Copy the whole folder that `model.save` wrote."
        ) from None


def as_cross_encoder(head: Classifier, files: SentenceFiles) -> Classifier:
    head = replace(head, rules=files.rules)
    if len(head.labels) > 1:
        has_sigmoid = (files.activation or "").endswith(".Sigmoid")
        return replace(head, activation="sigmoid") if has_sigmoid else head
    name = (files.activation or "Sigmoid").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise LoadError(f"A cross-encoder's activation_fn may be Sigmoid or Identity, not {name}.")
    return replace(head, activation=_ACTIVATIONS[name], task="rerank")


def _read(folder: Path, device: torch.device) -> SentenceFiles | None:
    model_config = optional_json(folder / "config.json")
    noted = model_config.get("sentence_transformers") or {}
    activation = noted.get(
        "activation_fn", model_config.get("sbert_ce_default_activation_function")
    )
    listing = folder / "modules.json"
    if not listing.is_file():  # older cross-encoders have only their config
        return SentenceFiles(None, InputRules(cuts=True), activation) if activation else None
    config = _known("model", optional_json(folder / "config_sentence_transformers.json"), folder)
    modules = parse_json(b'{"modules": %s}' % listing.read_bytes(), listing)["modules"]
    stages = [(each["type"].rpartition(".")[2], _inside(folder, each["path"])) for each in modules]
    kinds = [kind for kind, _ in stages]
    if stages[0] != ("Transformer", folder):
        raise _unserved(folder, kinds[0])
    rules = _rules(folder, config)
    head: Head | None = None
    if kinds[1:] == ["LogitScore"]:
        ids = _known("LogitScore", read_json(stages[1][1] / "config.json"), folder)
        head = token_scorer(ids["true_token_id"], ids.get("false_token_id"), rules)
    elif kinds[1:2] == ["Pooling"]:
        head = replace(_embedder(stages[1:], config, device), rules=rules)
    elif kinds[1:]:
        raise _unserved(folder, kinds[1])
    return SentenceFiles(head, rules, config.get("activation_fn") or activation)


def _inside(folder: Path, path: str) -> Path:
    if "/" in path or path == "..":
        raise ValueError(f"the stage {path!r} is not a subfolder")
    return folder / path


def _known(kind: str, config: dict[str, Any] | None, folder: Path) -> dict[str, Any]:
    """The config, unless it switches on something that would be dropped."""
    applied, harmless = _KNOWN_KEYS[kind]
    switched_on = {key: value for key, value in (config or {}).items() if value not in ({}, [])}
    keys = unapplied(switched_on, applied.split(), harmless)
    if keys:
        raise LoadError(
            f"The sentence-transformers files in {folder} set {listed(keys)}, which cannot be "
            "applied. Serve a copy without that, or put it into the model's own config."
        )
    return config or {}


def _rules(folder: Path, config: dict[str, Any]) -> InputRules:
    saved = next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})
    saved = _known("Transformer", saved, folder)
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _known("loading", saved.get(key), folder)
    of_the_tokenizer = saved.get("tokenizer_args") or saved.get("processor_kwargs")
    longest = _known("tokenizer", of_the_tokenizer, folder).get("model_max_length")
    processing = _known("processing", saved.get("processing_kwargs"), folder)
    text = _known("text", (processing.get("common") or {}) | (processing.get("text") or {}), folder)
    return InputRules(
        prompts=config.get("prompts") or {},
        default_prompt=config.get("default_prompt_name"),
        cuts=text.get("truncation", True) not in (False, "do_not_truncate"),
        max_length=text.get("max_length") or longest or saved.get("max_seq_length"),
        lengths={role: saved.get(f"{role}_length") for role in ("query", "document")},
        lower_case=bool(saved.get("do_lower_case")),
        as_chat="message" in (saved.get("modality_config") or ()),
        template_arguments=processing.get("chat_template") or {},
    )


def _embedder(
    stages: list[tuple[str, Path]], config: dict[str, Any], device: torch.device
) -> Embedder:
    pooling = _known("Pooling", read_json(stages[0][1] / "config.json"), stages[0][1])
    old_modes = [mode for key, mode in _OLD_POOLING_KEYS.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or old_modes or "mean"
    poolings = [modes] if isinstance(modes, str) else modes
    for mode in set(poolings) - POOLINGS.keys():
        raise ValueError(f"{mode!r} is no pooling mode")
    functions = []
    nbytes = 0
    for kind, folder in stages[1:]:
        weights = _weights(folder, device) if kind in ("Dense", "LayerNorm") else {}
        functions.append(_stage(kind, folder, weights))
        nbytes += sum(weight.nbytes for weight in weights.values())
    return Embedder(
        poolings=poolings,
        pools_the_prompt=pooling.get("include_prompt", True),
        stages=functions,
        normalizes=stages[-1][0] == "Normalize",
        dimensions=config.get("truncate_dim"),
        similarity=config.get("similarity_fn_name") or "cosine",
        nbytes=nbytes,
    )


def _stage(kind: str, folder: Path, weights: dict[str, Tensor]) -> Stage:
    config = optional_json(folder / "config.json")
    if kind in ("Normalize", "Dropout", "LayerNorm", "Dense"):
        _known("stage", config, folder)
    if {config.get(f"module_{side}_name") or _VECTOR for side in ("input", "output")} != {_VECTOR}:
        raise _unserved(folder.parent, f"{kind} on other values than the text's vector")
    match kind:
        case "Normalize":
            return partial(normalize, dim=-1)
        case "Dropout":
            return lambda vector: vector
        case "LayerNorm":
            weight = weights["norm.weight"]
            bias = weights["norm.bias"]
            return partial(layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)
        case "Dense":
            return _dense(read_json(folder / "config.json"), weights)
    raise _unserved(folder.parent, kind)


def _dense(config: dict[str, Any], weights: dict[str, Tensor]) -> Stage:
    path = config.get("activation_function", "torch.nn.Tanh")
    if not path.startswith("torch.nn."):
        raise ValueError(f"the activation {path} is not PyTorch's")
    activation = getattr(nn, path.rpartition(".")[2])()
    weight = weights["linear.weight"]

    def dense(vector: Tensor) -> Tensor:
        out: Tensor = activation(linear(vector, weight, weights.get("linear.bias")))
        if "residual.weight" in weights:
            return out + linear(vector, weights["residual.weight"])
        return out + vector if config.get("use_residual") else out

    return dense


def _weights(folder: Path, device: torch.device) -> dict[str, Tensor]:
    if (folder / "pytorch_model.bin").is_file() and not (folder / "model.safetensors").is_file():
        saved = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    else:
        saved = load((folder / "model.safetensors").read_bytes())
    return {name: tensor.to(device, torch.float32) for name, tensor in saved.items()}


def _unserved(folder: Path, kind: str) -> LoadError:
    return LoadError(
        f"{folder} has a sentence-transformers stage that is not served: {kind}. Those that are "
        "served are a Transformer, then Pooling with Dense, LayerNorm and Normalize, or LogitScore."
    )
