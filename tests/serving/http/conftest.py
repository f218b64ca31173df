"""One real `serve run`, with several applications, each under its own route prefix."""

import hashlib
import json
import shutil

import httpx2
import pytest
import yaml
from sentence_transformers import SentenceTransformer

from serve_app.serving.driver.controller import CONTROLLER_ENVIRONMENT
from tests.support import ROOT, encoders, sight, speech, tiny
from tests.support.hosting import hosting
from tests.support.ray_server import application, free_port, serve_run
from tests.support.turns import PIECES, TEMPLATES

KEY = "open-sesame-7"
ORIGIN = "https://app.example"
HOSTILE_NAME = "<img src=x onerror=alert(1)>"
HANDLER = """
import os, time
from sentence_transformers import SentenceTransformer
import numpy

class EndpointHandler:
    def __init__(self, path):
        self.files, self.busy = sorted(os.listdir(path)), False

    def __call__(self, data):
        assert not self.busy
        self.busy = True
        time.sleep(0.05)
        self.busy = False
        if data["inputs"] == "fail":
            open("/srv/secret/file")
        return {"echo": data, "files": self.files, "array": numpy.arange(2)}
"""


@pytest.fixture(scope="session")
def replaced_handlers(tmp_path_factory, base):
    """For each handler config, small weights of its architecture: (overrides, base, adapter)."""
    root = tmp_path_factory.mktemp("handlers")
    gptj = tiny.save_model(root / "gptj", "gptj", n_positions=2048)
    mistral = tiny.save_model(root / "mistral", "mistral")
    long = {"max_position_embeddings": 4096, "num_hidden_layers": 1}
    full = tiny.save_model(root / "full", **long)
    chosen = tiny.save_model(root / "trainer" / "checkpoint-36571", **long)
    tiny.save_model(root / "trainer" / "checkpoint-40000", "gpt2")
    qa, plain = tiny.save_adapter(root / "qa", gptj), tiny.save_adapter(root / "plain", base)
    hub = tiny.save_adapter(root / "hub", mistral)
    tiny.make_tokenizer().save_pretrained(hub)
    return {
        "gptj-8bit-qa": ({"model": qa, "base_model": gptj}, gptj, qa),
        "adapter-fp16": ({"model": plain}, base, plain),
        "mistral-hub-adapter": ({"model": hub, "base_model": mistral}, mistral, hub),
        "full-model-cpu": ({"model": full}, full, None),
        "trainer-checkpoint": ({"model": root / "trainer"}, chosen, None),
    }


@pytest.fixture(scope="session")
def judge(tmp_path_factory, base):
    """A classifier's folder, and its PEFT model."""
    folder = tmp_path_factory.mktemp("classifiers") / "judge"
    return folder, tiny.save_classifier(folder, base)


@pytest.fixture(scope="session")
def encoder_tasks(tmp_path_factory):
    """A folder with a BERT and an adapter for each task, and for each its library's model."""
    root = tmp_path_factory.mktemp("encoders")
    bert = encoders.save_encoder(root / "bert")
    embedder = SentenceTransformer(str(bert), device="cpu")
    models = {
        "embedder": encoders.train(embedder, root / "embedder"),
        "labeller": encoders.save_classifier(root / "labeller", bert),
        "entailer": encoders.save_classifier(root / "entailer", bert, labels=["no", "entails"]),
        "ranker": encoders.save_classifier(root / "ranker", bert, labels=["score"]),
        "reader": encoders.save_classifier(
            root / "reader", bert, tiny.lora(target_modules=["query"]), "QUESTION_ANS", "ab"
        ),
        "tagger": encoders.save_classifier(
            root / "tagger", bert, tiny.lora(target_modules=["query"]), "TOKEN_CLS"
        ),
    }
    config = models["ranker"].config
    config.sentence_transformers = {"activation_fn": "torch.nn.Sigmoid"}  # a cross-encoder
    config.save_pretrained(root / "ranker")
    return root, models


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    """A model that reads images: its folder and its processor."""
    folder = tmp_path_factory.mktemp("sighted") / "gemma"
    return folder, sight.save_sighted(folder, "gemma3")


@pytest.fixture(scope="session")
def hearing(tmp_path_factory):
    """A folder with a Whisper and two adapters, and PEFT's model for each of these."""
    root = tmp_path_factory.mktemp("hearing")
    base = speech.save_whisper(root / "whisper")
    seeds = {"one": 1, "two": 2}
    return root, {name: speech.save_adapter(root / name, base, seeds[name]) for name in seeds}


def shipped_args(name):
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    return config["applications"][0]["args"]


def on_a_shared_machine(args):
    modest = {
        "num_cpus": 0,
        "num_gpus": 0,
        "require_gpu": False,
        "autoscaling": {"max_replicas": 1},
    }
    return json.loads(json.dumps(args | modest, default=str))


@pytest.fixture(scope="package")
def server(
    tmp_path_factory,
    base,
    slow_base,
    adapters,
    judge,
    encoder_tasks,
    sighted,
    hearing,
    replaced_handlers,
):
    root = tmp_path_factory.mktemp("server")
    shutil.copytree(adapters["two"], root / "adapters" / HOSTILE_NAME)
    for name in ("labeller", "entailer", "ranker", "reader", "tagger"):
        shutil.copytree(encoder_tasks[0] / name, root / "tasks" / name)
    (root / "handler.py").write_text(HANDLER)
    apps = {
        "main": {
            "model": base,
            "adapters": adapters,
            "generation": {"max_new_tokens": 12},
            "limits": {"max_body_bytes": 100_000},
        },
        "guarded": {
            "model": slow_base,
            "trust_remote_code": True,
            "engine": "padded",
            "adapters": {"one": adapters["one"]},
            "adapter_dir": root / "adapters",
            "allowed_origins": [ORIGIN],
            "api_key_sha256": hashlib.sha256(KEY.encode()).hexdigest(),
            "batching": {"max_batch_size": 4, "wait_s": 1},
            "limits": {"max_pending_rows": 4, "deadline_s": 8},
        },
        "tools": {"model": tiny.save_parrot(root / "tools", PIECES, TEMPLATES["hermes"])},
        "judge": {
            "model": judge[0],
            "adapters": {"one": adapters["one"]},
            "aliases": {"moderator": "judge"},
        },
        "encoder": {
            "model": encoder_tasks[0] / "embedder",
            "adapter_dir": root / "tasks",
        },
        "sighted": {"model": sighted[0]},
        "hearing": {
            "model": hearing[0] / "one",
            "adapters": {"two": hearing[0] / "two"},
            "dtype": "float32",
            "generation": {"max_new_tokens": 12},
        },
        "bridge": {"model": adapters["one"], "handler": root / "handler.py"},
    }
    for name, (weights, _, _) in replaced_handlers.items():
        apps[name] = shipped_args(name) | weights
    applications = [application(name, on_a_shared_machine(args)) for name, args in apps.items()]
    applications[0]["route_prefix"] = "/"
    with hosting(base):  # compiles the kernels once, or each replica would do it at the same time
        port = free_port()
    # As a runtime_env, these variables would make each worker import Ray twice.
    config = {"applications": applications, "controller_options": None}
    with serve_run(config, "--metrics-export-port", port, env=CONTROLLER_ENVIRONMENT) as server:
        server.metrics_url = f"http://127.0.0.1:{port}/metrics"
        for app in applications:
            server.wait_until_healthy(app["route_prefix"].rstrip("/"))
        yield server


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture
def guarded(server):
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx2.Client(base_url=f"{server.url}/guarded", headers=headers, timeout=120) as client:
        yield client
