"""Load a model as the server would, and report what it is and what its adapters do."""

from dataclasses import dataclass

from serve_app.artifacts.adapter_files import read_adapter
from serve_app.artifacts.locate import Artifact, locate
from serve_app.artifacts.peft_adapter import apply_adapter
from serve_app.engine.memory_plan import MemoryPlan
from serve_app.messages import BASE_NAME, AdapterInfo, ModelInfo, Options, Request
from serve_app.runtime.first_pass import first_logits
from serve_app.runtime.gpus import local_gpus
from serve_app.runtime.host import ModelHost
from serve_app.settings import Settings


@dataclass(frozen=True)
class AdapterReport(AdapterInfo):
    memory_bytes: int
    answer: str
    logit_difference: float
    """The largest change that it makes to a logit of the first token, in plain PEFT."""
    lost_tokens: list[str]
    """Special tokens that it generated, and that its answer's text leaves out."""


@dataclass(frozen=True)
class Report:
    kind: str
    checkpoint: str | None
    model: ModelInfo
    weights_bytes: int
    kv_bytes_per_token: int | None
    memory_plan: MemoryPlan | None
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
            loader.memory_plan,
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
    adapted, tasks = (
        loaded.adapter.model or apply_adapter(saved, base).model,
        loaded.adapter.task_count,
    )
    request = Request(prompt, _greedy(new_tokens, 0 if tasks else None), name)
    row = host.factory.make(request, loaded)
    ours = first_logits(adapted, tuple(row.prompt), tasks)
    size = host.loader.base.adapter.vocabulary_size  # an adapter may add tokens
    plain = first_logits(base, tuple(min(token, size - 1) for token in row.prompt))
    shared, [result] = min(len(ours), len(plain)), host.complete([request])
    hidden = [u.token for u in result.updates if u.token.special and u.token.id not in row.eos_ids]
    return AdapterReport(
        **vars(loaded.info),
        memory_bytes=sum(tensor.nbytes for tensor in saved.tensors.values()),
        answer=result.text,
        logit_difference=float((ours[:shared] - plain[:shared]).abs().max()),
        lost_tokens=sorted({token.text for token in hidden if token.text not in result.text}),
    )
