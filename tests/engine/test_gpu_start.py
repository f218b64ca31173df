"""What a GPU's start needs, shown on a CPU that stands in for the card."""

import logging
import re
from itertools import chain

import pytest
import torch
import transformers as hf
from transformers.integrations import hub_kernels

from serve_app.base.load import choose_dtype, explaining_errors, load_base
from serve_app.engine import process
from serve_app.engine.kernels.gpu.kernels import GpuKernels
from serve_app.engine.model.runner import BatchedModel
from serve_app.errors import LoadError, UnsupportedError
from serve_app.files.locate import locate
from serve_app.runtime import served_model
from tests.support import encoders, tiny
from tests.support.families import FAMILIES
from tests.support.hosting import hosting

CPU = torch.device("cpu")


@pytest.fixture
def offline_card(monkeypatch):
    """transformers takes the device for CUDA, and the hub cannot be asked for its kernels."""
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda _: "cuda")
    monkeypatch.setattr(
        hub_kernels, "_kernels_kernelize", lambda *_, **__: pytest.fail("the hub was asked")
    )


def test_no_kernel_is_fetched_and_the_hooks_find_their_modules(tmp_path, offline_card, caplog):
    tiny.save_model(tmp_path, "qwen3_moe")
    with caplog.at_level(logging.INFO), hosting(tmp_path):
        assert re.search(r"The kernels run \d+ matmuls .* and 9 norms", caplog.text)


def test_a_hubs_error_is_not_taken_for_a_need_of_remote_code(tmp_path):
    with pytest.raises(LoadError, match="cannot be reached"), explaining_errors(tmp_path):
        raise ValueError("The hub cannot be reached. To skip this check, set trust_remote_code.")


def bytes_held(*models):
    tensors = chain.from_iterable(model.parameters() for model in models)
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("family", [*FAMILIES, "llama", "gemma2", "phi3", "gpt2"])
def test_fusing_holds_no_weight_twice(family):
    base = tiny.make_model(family)
    before = bytes_held(base)
    model = BatchedModel(base, GpuKernels(base.dtype, CPU, False))
    assert bytes_held(base, *model.modules._views) == before


def test_nor_in_an_encoder(tmp_path):
    base = load_base(locate(str(encoders.save_encoder(tmp_path, "gemma3_text"))), 0).model
    before = bytes_held(base)
    model = BatchedModel(base, GpuKernels(base.dtype, CPU, False))
    assert "0 of them fused" not in model.modules.summary
    assert bytes_held(base, *model.modules._views) == before


def test_a_model_that_waits_for_the_card_is_never_recorded(monkeypatch):
    runs = []

    def waits():
        runs.append(1)
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(process, "_wait_check", {})
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    for _ in range(3):
        with pytest.raises(UnsupportedError, match="waits for the card"):
            process.check_once_for_waits(waits)
    assert runs == [1]


@pytest.mark.parametrize(
    ("saved", "of_an_encoder", "expected"),
    [
        (torch.float32, True, torch.float16),
        (torch.bfloat16, True, torch.bfloat16),
        (torch.float32, False, torch.bfloat16),
    ],
)
def test_an_encoder_prefers_float16(monkeypatch, saved, of_an_encoder, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert choose_dtype("auto", saved, True, of_an_encoder) == expected


@pytest.mark.parametrize(("scale", "dtype"), [(1, "float16"), (1e6, "float32")])
def test_an_encoder_that_overflows_in_float16_runs_in_float32(tmp_path, monkeypatch, scale, dtype):
    model = hf.AutoModel.from_pretrained(encoders.save_encoder(tmp_path))
    model.encoder.layer[0].output.dense.weight.data *= scale
    model.save_pretrained(tmp_path)

    def as_on_a_card(files, gpus, wanted, *more):
        return load_base(files, 0, "float16" if wanted == "auto" else wanted, *more)

    monkeypatch.setattr(served_model, "load_base", as_on_a_card)
    with hosting(tmp_path, dtype="auto") as host:
        assert host.info().dtype == dtype
