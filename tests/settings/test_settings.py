import re

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from scripts.settings_reference import render
from serve_app.errors import PeftServeError, SettingsError
from serve_app.files.resolve import resolve
from serve_app.findings import Code
from serve_app.protocols import classify, native, openai_shapes
from serve_app.serving.driver.controller import CONTROLLER_OPTIONS
from serve_app.settings import parse_settings
from serve_app.settings.endpoint import parse_bases
from serve_app.settings.server import Limits
from tests.support import ROOT


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "`model`: Field required"),
        ({"adaptors": {}}, "`adaptors` is not a setting. Did you mean 'adapters'"),
        ({"batching": {"wait": 1}}, "Did you mean 'batching.wait_s'"),
        ({"temperature": 1}, "Did you mean 'generation.temperature'"),
        ({"dtype": "fp16"}, "`dtype`.*'float16'"),
        ({"num_gpus": "one"}, "`num_gpus`.*`auto` or a number"),
        ({"num_gpus": 1.5}, "whole number"),
        ({"generation": 5}, "`generation`.*keys and values"),
        ({"adapters": {"base": "x"}}, "reserved"),
        ({"aliases": {"base": "x"}}, "reserved"),
        ({"aliases": {"a": "x"}, "adapters": {"a": "x"}}, "also an adapter's name"),
        ({"aliases": {"a": "b", "b": "x"}}, "'a' names the alias 'b'"),
        ({"aliases": {"a": {"x": 0}}}, "weight is above 0"),
        ({"aliases": {"a": {"x": -1}}}, "`aliases.a.x`.*greater than or equal to 0"),
        ({"aliases": {"a": ["x", "y"]}}, "`aliases.a`.*name, or names with weights"),
        ({"hub_adapters": ["my-org"]}, "OWNER/NAME"),
        ({"prompt_template": "Answer:"}, "add {inputs}"),
        ({"autoscaling": {"min_replicas": 9, "max_replicas": 4}}, "min_replicas is above max"),
        ({"allow": ["other_bass"]}, "`allow.0`.*'other_base'"),
        ({"allowed_origins": "example.com"}, "a scheme and a host"),
        ({"prefix_cache": "all"}, "`scoped`, `true` or `false`"),
        ({"compile": True}, "`compile` is not a setting"),
        ({"handler": "h.py", "adapters": {"a": "x"}}, "so adapters would do nothing"),
        (
            {"handler": "h.py", "system_prompt": "x", "generation": {"seed": 1}},
            "so generation, system_prompt would do nothing",
        ),
    ],
)
def test_a_wrong_key_is_named(args, message):
    with pytest.raises(SettingsError, match=message):
        parse_settings({"model": "any", **args})


@pytest.mark.parametrize("key", ["model", "adapter_dir", "handler", "chat_template"])
def test_a_missing_path_is_found_before_any_weights_load(key, base):
    with pytest.raises(PeftServeError, match="/no/such/place"):
        resolve(parse_settings({"model": base, key: "/no/such/place"}))


def test_empty_sections_mean_the_defaults():
    args = yaml.safe_load("model: any\ngeneration:\nadapters:\nnum_gpus:")
    assert parse_settings(args) == parse_settings({"model": "any"})


@pytest.mark.parametrize(
    "file", [ROOT / "serve_config.yaml", *sorted(ROOT.glob("configs/*"))], ids=lambda f: f.name
)
def test_shipped_configs_are_valid_and_safe(file):
    config = yaml.safe_load(file.read_text())
    if config.get("kind") == "RayService":
        assert config["spec"]["rayClusterDeletionDelaySeconds"] > Limits().deadline_s
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    deployed = ServeDeploySchema.model_validate(config)
    settings, *_ = parse_bases(deployed.applications[0].args).values()
    if file.stem in ("cluster", "kuberay"):
        assert settings.num_gpus == 1
    else:
        assert deployed.http_options.host == "127.0.0.1"
    assert settings.require_gpu == (file.stem not in ("serve_config", "full-model-cpu", "company"))
    assert "serve_app.serving.request_ids.proxy_middlewares" in file.read_text()
    if file.stem in ("serve_config", "full-model-cpu"):
        assert config["controller_options"] == CONTROLLER_OPTIONS


def test_kuberay_gets_a_token_and_time_to_drain():
    cluster = yaml.safe_load((ROOT / "configs/kuberay.yaml").read_text())["spec"][
        "rayClusterConfig"
    ]
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        drain_s = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert Limits().deadline_s < drain_s < pod["terminationGracePeriodSeconds"]


def test_the_manual_explains_every_finding():
    explained = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert set(Code) <= set(explained)


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == render(), "run scripts/settings_reference.py"


def test_the_api_page_names_every_parameter():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    payloads = (
        native.Parameters,
        openai_shapes.CompletionRequest,
        openai_shapes.ChatRequest,
        classify.ClassifyRequest,
    )
    assert {name for payload in payloads for name in payload.model_fields} - named == set()
