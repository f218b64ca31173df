"""Each private part that we use still exists, and does what we take it to do."""

import ast
import ctypes
import gc
import inspect
import tomllib

import peft
import pytest
import torch
import transformers as hf
from packaging.requirements import Requirement
from packaging.version import Version
from ray.serve.context import ReplicaContext
from ray.serve.request_router import RequestRouter

from serve_app.base.experts import is_stacked
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.private import bitsandbytes as of_bitsandbytes
from serve_app.private import peft as of_peft
from serve_app.private import torch as of_torch
from serve_app.private import transformers as of_transformers
from serve_app.serving import ray_private
from tests.support import ROOT, sight, tiny

DOCUMENTED = {"_fields", "_replace", "_exit"}  # of named tuples, and of os


@pytest.mark.parametrize(
    "library", ["torch", "transformers", "kernels", "peft", "bitsandbytes", "ray"]
)
def test_each_library_is_held_to_a_minor_release(library):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [wanted] = (r for r in map(Requirement, project["dependencies"]) if r.name == library)
    bounds = {each.operator: Version(each.version) for each in wanted.specifier}
    assert bounds["<"].release == (bounds[">="].major, bounds[">="].minor + 1)


def test_no_other_module_uses_a_private_name_of_a_library():
    files = [
        file for file in (ROOT / "serve_app").rglob("*.py") if "private" not in str(file.parts[-2:])
    ]
    found = []
    # In Python 3.11, `ast.parse` fails if a finalizer of earlier garbage parses code meanwhile.
    gc.collect()
    for file in files:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        ours = DOCUMENTED | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            names = []
            if isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(each.name for each in node.names)]
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = [node.attr]
            private = {name for name in names if name[0] == "_" and name[1] != "_"}
            found += [f"{file.name}: {name}" for name in private - ours]
    assert found == []


def test_torchs_modules():
    shared = torch.nn.BatchNorm1d(2)
    assert list(of_torch.children_of(torch.nn.Sequential(shared, shared))) == ["0", "1"]
    assert list(of_torch.own_parameters(shared)) == ["weight", "bias"]
    assert {"weight", "running_mean"} <= of_torch.own_tensors(shared).keys()


def test_torchs_operations():
    assert list(of_torch.written_arguments(torch.ops.aten.add_.Tensor)) == [(0, "self")]
    assert list(of_torch.written_arguments(torch.ops.aten.add.Tensor)) == []
    assert of_torch.function_named("relu") is torch.relu
    assert of_torch.function_named("gelu") is torch.nn.functional.gelu
    assert ctypes.CDLL(of_torch.LIBRARY_FILE).omp_get_max_threads() >= 1
    with pytest.raises((RuntimeError, ValueError), match="maybe"):
        of_torch.set_allocator_settings("expandable_segments:maybe")


def test_transformers_models():
    model = tiny.make_model()
    assert of_transformers.uses_the_attention_interface(model)
    assert of_transformers.takes_logits_to_keep(model)
    assert any(
        "attn" in each for each in of_transformers.ignored_tensor_patterns(tiny.make_model("gpt2"))
    )
    of_transformers.set_attention(model.config, "not registered")
    with pytest.raises(KeyError, match="not registered"):
        model(torch.tensor([[5]]))


def test_transformers_experts_and_mixers():
    experts = next(filter(is_stacked, tiny.make_model("qwen3_moe").modules()))
    gate, up = torch.randn(2, 3, 4)
    activated = of_transformers.gate_of(experts)(torch.cat([gate, up], dim=1))
    torch.testing.assert_close(activated, torch.nn.functional.silu(gate) * up)
    mixer = tiny.make_model("qwen3_5").model.layers[0].linear_attn
    assert "causal_conv1d_fn" in of_transformers.functions_of(mixer)


def test_transformers_processors_and_pipelines(tmp_path):
    processor = sight.save_sighted(tmp_path, "gemma3")
    assert of_transformers.image_token_counts(processor, [(64, 64)]) == [processor.image_seq_length]
    tokenizer = tiny.make_tokenizer()
    encoded = tokenizer("one", return_offsets_mapping=True, add_special_tokens=False)
    outputs = {
        "sentence": "one",
        "input_ids": [encoded.input_ids],
        "offset_mapping": [encoded.offset_mapping],
        "special_tokens_mask": torch.zeros(1, len(encoded.input_ids)),
        "logits": torch.tensor([0.0, 9]).expand(1, len(encoded.input_ids), 2),
    }
    [entity] = of_transformers.entity_grouper(tokenizer, ["O", "I-X"])([outputs], "simple", None)
    assert (entity["entity_group"], entity["start"], entity["end"]) == ("X", 0, 3)


def test_pefts_layers():
    gemma = peft.get_peft_model(
        tiny.make_model("gemma2"), tiny.lora(target_modules=["embed_tokens"])
    )
    assert of_peft.embedding_scale(gemma.get_input_embeddings()) == 64**0.5
    on_experts = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    mixture = peft.get_peft_model(tiny.make_model("qwen3_moe"), on_experts)
    assert of_peft.has_swapped_features(mixture.base_model.model.model.layers[0].mlp.experts)


def test_bitsandbytes_weights(base):
    def first_layer(**options):
        config = hf.BitsAndBytesConfig(**options)
        model = tiny.load_model(base, quantization_config=config, device_map="cpu")
        return next(iter(inner_linears(model).values()))

    layer = first_layer(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    parts = of_bitsandbytes.four_bit_weight(layer)
    codes = torch.stack([parts.codes >> 4, parts.codes & 15], dim=1).flatten()
    values = parts.levels[codes.long()] * parts.scales.repeat_interleave(parts.block_size)
    torch.testing.assert_close(values, weight_matrix(layer).flatten().float())
    layer = first_layer(load_in_8bit=True)
    parts = of_bitsandbytes.eight_bit_weight(layer)
    torch.testing.assert_close(
        parts.codes * parts.scales[:, None] / 127, weight_matrix(layer).float()
    )


def test_ray():
    assert ray_private.request_id() == ""
    assert {"add_handler", "remove_handler"} <= set(dir(ray_private.worker_output))
    assert "_deployment_config" in ReplicaContext.__annotations__
    assert "self._deployment_id = " in inspect.getsource(RequestRouter.__init__)
    assert RequestRouter.queue_len_response_deadline_s > 0
