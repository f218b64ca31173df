"""Shared fixtures. This file and tests/gpu need only torch, triton, transformers and peft."""

import gc
import os
import re

import pytest
import torch

from tests.support import LOOPBACK

# Ray and Triton read these when they are imported.
os.environ.update(LOOPBACK)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Tests run side by side, and idle OpenMP threads spin. The variable is for the servers.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# PEFT imports bitsandbytes, whose decorators import the compiler: a fifth of a replica's start.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

from tests.support import tiny  # noqa: E402

LONGEST_GROUPS = """server test_cluster test_recipes test_kernels test_families test_cluster_steps
    test_training test_two_applications
    test_same_answer test_command test_readme test_methods_over_http test_cpu_kernels test_methods
    test_folders""".split()
# `make test-quick` leaves out what starts Ray, downloads, or compiles for other hardware.
SLOW_GROUPS = """server test_cluster test_recipes test_readme test_methods_over_http
    test_kernels test_cluster_steps test_training test_two_applications""".split()
SLOW_TESTS = "smollm2|from_the_hub|flan_t5|hub_id|avx2_alone|test_run_refuses_more|test_run_prints"


def group_of(item):
    """Tests that share a server or a module's fixtures stay in one xdist worker."""
    return "server" if item.path.parent.name == "server" else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The longest groups start first, so that the workers end together."""
    places = {group: place for place, group in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: places.get(group_of(item), len(places)))
    for item in items:
        if group_of(item) in SLOW_GROUPS or re.search(SLOW_TESTS, item.name):
            item.add_marker(pytest.mark.slow)
        if group_of(item) == "server":  # whichever runs first waits for a dozen models to start
            item.add_marker(pytest.mark.timeout(800))
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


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
