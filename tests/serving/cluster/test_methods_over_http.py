"""The main job: adapters of different methods on a real model, all at once, through `serve run`."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import peft
import pytest
import torch
import yaml

from tests.support import ROOT, tiny
from tests.support.ray_server import serve_run

pytestmark = pytest.mark.ray

CONFIGS = {
    "lora": tiny.lora(),
    "dora": tiny.lora(use_dora=True, target_modules=["q_proj", "v_proj"]),
    "ia3": peft.IA3Config(),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=8),
}
CHAT = [{"role": "user", "content": "Name three rivers."}]


def test_four_methods_share_the_batch_and_give_pefts_tokens(tmp_path):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    args, expected = config["applications"][0]["args"], {}
    for name, method in CONFIGS.items():
        model = tiny.load_model(args["model"], dtype=torch.float32)
        tiny.trained(model, method, strength=0.03).save_pretrained(tmp_path / name)
        args["adapters"][name] = str(tmp_path / name)
        reference = tiny.Reference(args["model"], tmp_path / name, dtype=torch.float32)
        ids = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        expected[name] = reference.tokens(ids, 16)
    assert len({str(ids) for ids in expected.values()}) == len(CONFIGS)
    args["dtype"] = "float32"

    def ask(name):
        parameters = {"adapter_id": name, "max_new_tokens": 16, "details": True}
        body = {"inputs": CHAT[0]["content"], "parameters": parameters}
        [reply] = httpx2.post(server.url, json=body, timeout=120).json()
        return [token["id"] for token in reply["details"]["tokens"]]

    with serve_run(config) as server, ThreadPoolExecutor(len(CONFIGS)) as clients:
        server.wait_until_healthy()
        assert list(clients.map(ask, CONFIGS)) == list(expected.values())
        adapters = httpx2.get(f"{server.url}/info", timeout=60).json()["adapters"]
    assert [each["engine"] for each in adapters] == ["continuous"] * 6
