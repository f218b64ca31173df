"""Load a full model onto its device, in its dtype, with every weight accounted for."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from serve_app.base.encoders import is_encoder
from serve_app.base.lazy import LazyParameter
from serve_app.base.quantized.choice import saved_format, wanted_format
from serve_app.base.quantized.format import Format, FormatError
from serve_app.base.quantized.loading import choose_format, load_model, unquantized_experts
from serve_app.base.report import check_loading_report, refuse_misfits, tower_damage
from serve_app.base.saved_heads import excuse_a_missing_head, take_saved_head
from serve_app.base.split.loading import SplitPlan, keeping_shards, share_out_biases
from serve_app.base.towers import SpareTowers, auto_class, remove_towers
from serve_app.errors import LoadError, listed, summary
from serve_app.files.locate import Artifact
from serve_app.files.sources import read_json
from serve_app.files.versions import digests_of, unchanged, version_of
from serve_app.files.weight_files import WEIGHT_SUFFIXES
from serve_app.findings import Finding

_CACHE_LINE = 64  # bytes
_WRAPPER_PREFIXES = {r"^(module\.|_orig_mod\.)+": ""}


@dataclass(frozen=True, eq=False)
class Base:
    artifact: Artifact
    version: str
    model: PreTrainedModel
    """Only views of it ever run, so it is safe to copy at any time."""
    quantization: str | None
    """The name of its format."""
    findings: tuple[Finding, ...]
    generates: bool
    saved_head: Mapping[str, torch.Tensor]
    """The tensors of a classifier's head, if it was saved with any."""
    towers: SpareTowers | None


def load_base(
    artifact: Artifact,
    gpus: int,
    dtype: str = "auto",
    quantization: str | None = None,
    trust_remote_code: bool = False,
    plan: SplitPlan | None = None,
) -> Base:
    """With `gpus` above 1, accelerate spreads whole layers over the cards.

    With a `plan`, every rank makes this call, and keeps its own shards.
    """
    with unchanged(artifact) as files:
        with _without_other_weights(artifact) as folder, explaining_errors(artifact.folder):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            form, findings = choose_format(config, artifact, quantization)
            torch_dtype = choose_dtype(dtype, config.dtype, gpus > 0, is_encoder(config))
            options = _loading_options(torch_dtype, gpus, trust_remote_code)
            with keeping_shards(plan) if plan else nullcontext():
                model, report = load_model(folder, artifact, config, form, **options)
        model.eval().requires_grad_(False)
        refuse_misfits(report, artifact.folder)
        _refuse_offloading(model, gpus)
        findings += unquantized_experts(model, form)
        _copy_out_of_the_files(model)
        share_out_biases(model)
        with explaining_errors(artifact.folder):
            towers = remove_towers(model)
        saved_head = take_saved_head(report, model, artifact)
        generates = excuse_a_missing_head(report, model)
        findings += check_loading_report(report, model, artifact)
        version = version_of(digests_of(files))
    if is_encoder(model.config):
        model.generation_config = GenerationConfig()
    else:
        model.config.get_text_config().use_cache = True
        model.generation_config.use_cache = True
    return Base(
        artifact=artifact,
        version=version,
        model=model,
        quantization=form.name if form else None,
        findings=tuple(findings),
        generates=generates,
        saved_head=saved_head,
        towers=SpareTowers(towers, tower_damage(report, model)) if towers else None,
    )


def empty_model(
    folder: Path, dtype: torch.dtype, quantization: str | None, trust_remote_code: bool
) -> tuple[PreTrainedModel, Format | None]:
    """On the meta device, from its config alone. And the format that it would be served in."""
    trust = {"trust_remote_code": trust_remote_code}
    with explaining_errors(folder), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, **trust)
        form = saved_format(config) or wanted_format(quantization)
        return auto_class(config).from_config(config, dtype=dtype, **trust).eval(), form


def _loading_options(dtype: torch.dtype, gpus: int, trust_remote_code: bool) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "device_map": "auto" if gpus > 1 else {"": "cuda:0" if gpus else "cpu"},
        "trust_remote_code": trust_remote_code,
        "weights_only": True,
        "use_kernels": False,  # on a GPU it would download code, and our hooks would not match
        "key_mapping": _WRAPPER_PREFIXES,
        "ignore_mismatched_sizes": True,  # so that the report names them
        "output_loading_info": True,
    }


def _copy_out_of_the_files(model: PreTrainedModel) -> None:
    """transformers leaves tensors mapped, and they would change when their file is overwritten."""
    held = chain(model.parameters(), model.buffers())
    tensors = [each for each in held if not isinstance(each, LazyParameter)]
    # bitsandbytes keeps scales on a weight, in its quant_state, and in its layer's state.
    holders: list[object] = [*tensors, *(vars(module).get("state") for module in model.modules())]
    while holders:
        attributes = getattr(holders.pop(), "__dict__", {})
        tensors += (value for value in attributes.values() if isinstance(value, torch.Tensor))
        holders += (attributes[name] for name in ("quant_state", "state2") if name in attributes)
    copies: dict[object, torch.Tensor] = {}
    for tensor in dict.fromkeys(tensors):
        if tensor.device.type == "cpu" and tensor.data_ptr():
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if key not in copies:  # so that tensors which shared their memory still do
                copies[key] = _copy(tensor.data)
            tensor.data = copies[key]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """In float32, the copy starts at the same place in a cache line.

    The last bit of MKL's products depends on that place, and a top-k that meets a tie, as in Doge's
    attention, turns that bit into another answer than plain transformers gives.
    """
    if tensor.dtype != torch.float32:
        return tensor.clone(memory_format=torch.contiguous_format)
    room = torch.UntypedStorage(tensor.nbytes + _CACHE_LINE)
    start = (tensor.data_ptr() - room.data_ptr()) % _CACHE_LINE
    storage = room[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(storage).view(tensor.shape).copy_(tensor)


def choose_dtype(
    wanted: str, saved: torch.dtype | None, on_gpu: bool, of_an_encoder: bool = False
) -> torch.dtype:
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if not on_gpu:  # float16 is many times slower than either on a CPU
        return torch.bfloat16 if saved == torch.bfloat16 else torch.float32
    if of_an_encoder and saved != torch.bfloat16:  # bfloat16's rounding can swap close documents
        return torch.float16
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if saved != torch.float16 and native else torch.float16


def _refuse_offloading(model: PreTrainedModel, gpus: int) -> None:
    """PEFT leaves an adapter's tensors empty on an offloaded layer, which gives NaN."""
    places = getattr(model, "hf_device_map", None) or {}
    offloaded = [name or "all" for name, place in places.items() if place in ("cpu", "disk")]
    if offloaded and gpus > 1:
        raise LoadError(
            f"The model does not fit its GPUs: {listed(offloaded, 3)} would be offloaded. Set "
            "`quantization: int4`, or raise `num_gpus`."
        )


@contextmanager
def _without_other_weights(artifact: Artifact) -> Iterator[Path]:
    """transformers would apply an adapter beside the model, and prefer a stale single file."""
    used = {file.name for file in artifact.weight_files}
    files = list(artifact.folder.iterdir())
    hidden = [
        file
        for file in files
        if file.name.startswith("adapter_")
        or (file.name.endswith(WEIGHT_SUFFIXES) and file.name not in used)
    ]
    if not any(file.name.startswith(("adapter_", "model.safetensors")) for file in hidden):
        yield artifact.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in set(files) - set(hidden):
            Path(links, file.name).symlink_to(file.resolve())
        yield Path(links)


@contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    """Turn what transformers raises while loading from `folder` into a LoadError."""
    try:
        yield
    except FormatError as error:
        raise LoadError(f"The model in {folder} {error}.") from None
    except LoadError:
        raise
    except torch.OutOfMemoryError:
        raise LoadError(
            f"The model in {folder} does not fit in GPU memory. Set `quantization: int4`, or "
            "raise `num_gpus`."
        ) from None
    except Exception as error:
        if "trust_remote_code" in str(error) and "custom code" in str(error):
            raise LoadError(
                f"{folder} needs Python code of its own to run. If you trust that code, set "
                "`trust_remote_code: true`."
            ) from None
        for file in folder.glob("*.json"):
            read_json(file)  # a damaged file is a better explanation than its symptom
        raise LoadError(f"transformers cannot load {folder}: {summary(error)}") from error
