"""Load a model as the server would, and report what it is and what its adapters do."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationConfig

from serve_app.artifacts.adapter_files import read_adapter
from serve_app.artifacts.locate import Artifact, locate
from serve_app.artifacts.peft_adapter import apply_adapter
from serve_app.artifacts.views import make_view
from serve_app.engine.padded import model_inputs
from serve_app.engine.requests.row import Row
from serve_app.messages import BASE_NAME, AdapterInfo, ModelInfo, Options, Request
from serve_app.runtime.host import ModelHost, local_gpus
from serve_app.settings import Settings


@dataclass(frozen=True)
class AdapterReport(AdapterInfo):
    memory_bytes: int
    answer: str
    logit_difference: float
    """The largest change that it makes to a logit of the first token, in plain PEFT."""


@dataclass(frozen=True)
class Report:
    kind: str
    checkpoint: str | None
    model: ModelInfo
    weights_bytes: int
    kv_bytes_per_token: int | None
    prompt: str
    base_answer: str
    adapters: list[AdapterReport]


def inspect(settings: Settings, prompt: str, new_tokens: int) -> Report:
    host = ModelHost(settings, local_gpus(settings))
    try:
        loader = host.loader
        fields = dict.fromkeys(host.factory.prompts.fields, prompt)
        artifacts = {n: locate(spec, wanted="adapter") for n, spec in settings.adapters.items()}
        if loader.artifact.kind == "adapter":
            artifacts = {host.catalog.default.name: loader.artifact, **artifacts}
        return Report(
            loader.artifact.kind,
            loader.artifact.checkpoint,
            host.info(),
            loader.model.get_memory_footprint(),
            loader.continuous.model.kv_bytes_per_token if loader.continuous else None,
            prompt,
            host.complete([Request(fields, _greedy(new_tokens), BASE_NAME)])[0].text,
            [_try_adapter(host, *named, fields, new_tokens) for named in artifacts.items()],
        )
    finally:
        host.close()


def _greedy(new_tokens: int, task_id: int | None = None) -> Options:
    return Options(max_new_tokens=new_tokens, do_sample=False, task_id=task_id)


def _try_adapter(
    host: ModelHost, name: str, artifact: Artifact, prompt: dict[str, str], new_tokens: int
) -> AdapterReport:
    loaded, saved, base = host.catalog.acquire(name), read_adapter(artifact), host.loader.model
    adapted = loaded.adapter.model or apply_adapter(saved, base)[0]
    request = Request(prompt, _greedy(new_tokens, 0 if loaded.adapter.task_count else None), name)
    row = replace(host.factory.make(request, loaded), adapter=loaded.adapter)

    def first_logits(model: Any, row: Row) -> torch.Tensor:
        config = GenerationConfig(
            max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
        output = model.generate(**model_inputs(model, [row]), generation_config=config)
        logits: torch.Tensor = output.logits[0][0]
        return logits

    ours = first_logits(adapted, row)
    plain = first_logits(make_view(base), replace(row, adapter=host.loader.base.adapter))
    shared = min(len(ours), len(plain))  # an adapter may add tokens
    return AdapterReport(
        **vars(loaded.info),
        memory_bytes=sum(tensor.nbytes for tensor in saved.tensors.values()),
        answer=host.complete([request])[0].text,
        logit_difference=float((ours[:shared] - plain[:shared]).abs().max()),
    )
