"""The shipped config on a machine with a card: Ray grants it, and the replica serves from it."""

import httpx2
import pytest
import torch
import yaml

from tests.support import ROOT, tiny
from tests.support.http import at_once, payload
from tests.support.ray_server import serve_run

pytestmark = [pytest.mark.ray, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_a_replica_takes_the_card_and_gives_pefts_tokens(base, adapters, references):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["applications"][0]["args"] |= {
        "model": str(base),
        "adapters": {name: str(adapters[name]) for name in ("one", "dora")},
        "load_roots": [str(base.parent)],
        "text_as_chat": False,
        "dtype": "float32",
    }
    cases = [(prompt, name) for prompt in tiny.PROMPTS for name in references]

    def ask(case):
        [reply] = httpx2.post(server.url, json=payload(*case, details=True), timeout=120).json()
        return [token["id"] for token in reply["details"]["tokens"]]

    with serve_run(config) as server:
        server.wait_until_healthy()
        load = {"lora_name": "two", "lora_path": str(adapters["two"])}
        httpx2.post(f"{server.url}/v1/load_lora_adapter", json=load, timeout=120).raise_for_status()
        assert at_once(ask, cases) == [references[name].tokens(prompt) for prompt, name in cases]
        info = httpx2.get(f"{server.url}/info", timeout=60).json()
    assert info["device"] == "cuda:0"
    assert "(Triton kernels)" in info["engine_reason"]
    assert "its decode steps are replayed" in info["engine_reason"]
