"""Shared fixtures. This file and tests/gpu need only torch, triton, transformers and peft."""

import gc
import os
from collections import Counter

import pytest
import torch

from tests import support

# Ray and Triton read these when they are imported.
os.environ.update(support.LOOPBACK)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.backends.cudnn.allow_tf32 = False  # or a tower's convolution is far from the CPU's
# Tests run side by side, and idle OpenMP threads spin. The variable is for the servers.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# PEFT imports bitsandbytes, whose decorators import the compiler: a fifth of a replica's start.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

from tests.support import tiny  # noqa: E402

SLOW_MARKS = ("ray", "compiles", "hub")


def group_of(item):
    """Tests that share a server or a module's fixtures stay in one xdist worker."""
    return "server" if shares_the_server(item) else str(item.path)


def shares_the_server(item):
    return item.path.parent.name == "http"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The groups that are likely to be longest start first, so that the workers end together."""
    weights = Counter()
    for item in items:
        if shares_the_server(item):  # whichever is first waits for a dozen models to start
            item.add_marker(pytest.mark.ray)
            item.add_marker(pytest.mark.timeout(800))
        is_slow = any(map(item.get_closest_marker, SLOW_MARKS))
        weights[group_of(item)] += 50 if is_slow else 1
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group_of(item).rpartition("tests/")[2]))
    items.sort(key=lambda item: (-weights[group_of(item)], group_of(item)))


def pytest_runtest_setup(item):
    support.RAY_IS_BARRED = item.get_closest_marker("ray") is None


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def slow_base(tmp_path_factory):
    return tiny.save_slow_model(tmp_path_factory.mktemp("models") / "slow-llama")


@pytest.fixture(scope="session")
def adapters(base):
    """Two plain LoRAs and a DoRA."""
    configs = {"one": tiny.lora(), "two": tiny.lora(r=2), "dora": tiny.lora(use_dora=True)}
    return {
        name: tiny.save_adapter(base.parent / name, base, config, seed)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture(scope="session")
def references(base, adapters):
    folders = {"base": None, **adapters}
    return {name: tiny.Reference(base, folder) for name, folder in folders.items()}
