"""Shared fixtures. This file and tests/gpu need only torch, triton, transformers and peft."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers does

from tests.support import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def adapters(base):
    """Two plain LoRAs, and one that only PEFT can run."""
    configs = {"one": tiny.lora(), "two": tiny.lora(r=2), "dora": tiny.lora(use_dora=True)}
    return {
        name: tiny.save_adapter(base.parent / name, base, config, seed)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture(scope="session")
def references(base, adapters):
    folders = {"base": None, **adapters}
    return {name: tiny.Reference(base, folder) for name, folder in folders.items()}
