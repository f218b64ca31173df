"""Quantized checkpoints from the tools' own packers, each with a plain twin of the same values."""

import json
from contextlib import contextmanager

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

from tests.support import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64}
_GROUP = 32


@contextmanager
def editing(folder):
    """Gives its tensors and its config, and saves them afterwards."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    yield tensors, config
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def save_with_twin(folder, scheme, architecture="llama", prepare=None, **changes):
    """`folder`/quantized and `folder`/twin. `prepare` may first change the model."""
    model = tiny.make_model(architecture, **WIDE | changes)
    if prepare:
        prepare(model)
    for name in ("quantized", "twin"):
        model.save_pretrained(folder / name)
        tiny.make_tokenizer().save_pretrained(folder / name)
    with editing(folder / "quantized") as (packed, config), editing(folder / "twin") as (twin, _):
        for name in [name for name, tensor in packed.items() if _is_a_matrix(name, tensor)]:
            weight = packed.pop(name)
            is_conv1d = architecture == "gpt2"
            parts, values, settings = SCHEMES[scheme](weight.T if is_conv1d else weight)
            packed |= {f"{name.removesuffix('weight')}{key}": each for key, each in parts.items()}
            twin[name] = values.T if is_conv1d else values
        config["quantization_config"] = settings
    return folder / "quantized", folder / "twin"


def _is_a_matrix(name, tensor):
    left_out = ("embed", "lm_head", "wte", "wpe", ".gate.weight", "router")
    return tensor.ndim == 2 and not any(word in name for word in left_out)


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def _rounded(weight, bits, group, is_symmetric):
    """The values, and each group's scale and zero point."""
    groups = weight.unflatten(1, (-1, group))
    most = 2**bits - 1
    scales = (2 * groups.abs().amax(-1, keepdim=True) / most).half().float()
    zeros = torch.full_like(scales, (most + 1) // 2)
    if not is_symmetric:
        zeros += torch.randint_like(zeros, -2, 3)
    codes = (groups / scales + zeros).round().clamp(0, most)
    return ((codes - zeros) * scales).flatten(1), scales[..., 0], zeros[..., 0]


def _gptq(bits=4, sym=True, desc_act=False, version="gptq", group=_GROUP, with_zeros=True):
    def quantize(weight):
        outputs, inputs = weight.shape
        size = inputs if group == -1 else group
        values, scales, zeros = _rounded(weight, bits, size, sym)
        packer = qlinear_torch_zp if version == "gptq" else qlinear_torch
        layer = packer.QuantLinear(bits, size, inputs, outputs, False)
        layer.device = "cpu"
        layer.pack(_linear(values), scales, zeros, device="cpu")
        parts = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
        parts["g_idx"] = torch.arange(inputs, dtype=torch.int32) // size
        if desc_act:  # as with one Hessian for each input, layers of one width share their order
            seed = inputs + (outputs if desc_act == "apart" else 0)
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
            parts |= {"qweight": _reordered(parts["qweight"], order, bits), "g_idx": order // size}
            values = values[:, order]
        if not with_zeros:
            del parts["qzeros"], parts["g_idx"]
        options = {"bits": bits, "group_size": group, "sym": sym, "desc_act": bool(desc_act)}
        return parts, values, {"quant_method": "gptq", "checkpoint_format": version, **options}

    return quantize


def _reordered(words, order, bits):
    shifts = torch.arange(0, 32, bits)[None, :, None]
    codes = (words[:, None].long() >> shifts & 2**bits - 1).flatten(0, 1)[order]
    return (codes.view(len(words), -1, words.shape[1]) << shifts).sum(1).int()


def _awq(weight):
    values, scales, zeros = _rounded(weight, 4, _GROUP, is_symmetric=False)
    arguments = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous(), "device": "cpu"}
    layer = WQLinear_GEMM.from_linear(_linear(values), 4, _GROUP, **arguments)
    parts = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
    options = {"bits": 4, "group_size": _GROUP, "version": "gemm", "zero_point": True}
    return parts, values, {"quant_method": "awq", **options}


def _compressed(preset, **changes):
    def quantize(weight):
        model = torch.nn.Sequential(_linear(weight))
        scheme = preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        apply_quantization_config(model, config, show_progress=False)
        _calibrate(model[0], scheme.weights)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        parts = {key: each.clone() for key, each in model[0].state_dict().items()}
        settings = compressor.quantization_config.model_dump(mode="json") | {"ignore": ["lm_head"]}
        compressor.decompress_model(model)
        values = model[0].weight.data.float()
        if preset.startswith("NVFP4"):  # which the library unpacks only to bfloat16
            scales = parts["weight_scale"].float() / parts["weight_global_scale"]
            scales = scales.repeat_interleave(16, dim=1)
            values = (2 * values / scales).round() / 2 * scales
        return parts, values, settings

    return quantize


def _calibrate(layer, arguments):
    weight = layer.weight.data
    outputs, inputs = weight.shape
    block = arguments.block_structure or (1, arguments.group_size or inputs)
    if arguments.strategy == "tensor":
        block = (outputs, inputs)
    blocks = weight.view(outputs // block[0], block[0], -1, block[1])
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.01)


def _block_fp8(weight):
    """The same codes and scales as compressed-tensors has, under other names."""
    parts, values, _ = _compressed("FP8_BLOCK", block_structure=[32, 64])(weight)
    parts = {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}
    config = FineGrainedFP8Config(weight_block_size=(32, 64))
    return parts, values, json.loads(config.to_json_string())


SCHEMES = {
    "gptq4": _gptq(),
    "gptq4_zero_points": _gptq(sym=False),
    "gptq4_no_zeros": _gptq(with_zeros=False),
    "gptq4_v2": _gptq(sym=False, version="gptq_v2"),
    "gptq4_one_group": _gptq(group=-1),
    "gptq4_activation_order": _gptq(desc_act=True),
    "gptq8_orders_apart": _gptq(bits=8, sym=False, desc_act="apart"),
    "awq": _awq,
    "block_fp8": _block_fp8,
    "w4a16": _compressed("W4A16", group_size=_GROUP),
    "w4a16_zero_points": _compressed("W4A16_ASYM", group_size=_GROUP),
    "w8a16": _compressed("W8A16", strategy="group", group_size=_GROUP),
    "w8a8": _compressed("W8A8"),
    "fp8_static": _compressed("FP8"),
    "fp8_dynamic": _compressed("FP8_DYNAMIC"),
    "fp8_blocks": _compressed("FP8_BLOCK", block_structure=[32, 64]),
    "nvfp4": _compressed("NVFP4A16"),
}
