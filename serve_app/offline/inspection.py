"""Load a model as the server would, and report what it is and what its adapters do."""

from dataclasses import dataclass

from serve_app.adapters.peft.apply import apply_adapter
from serve_app.adapters.read import read_adapter
from serve_app.engine.memory_plan import MemoryPlan
from serve_app.files.locate import Artifact, locate
from serve_app.messages import BASE_NAME, AdapterInfo, Chat, ModelInfo, Options, Prompt, Request
from serve_app.runtime.first_pass import first_logits
from serve_app.runtime.gpus import local_gpus
from serve_app.runtime.host import ModelHost
from serve_app.runtime.loaders import LoadedAdapter
from serve_app.settings import Settings


@dataclass(frozen=True)
class AdapterReport(AdapterInfo):
    memory_bytes: int
    answer: str
    """A classifier's is its likeliest label."""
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
    sent_as_chat: bool
    """For the default model. Each adapter with a chat template gets a chat."""
    base_answer: str
    adapters: list[AdapterReport]


def inspect(settings: Settings, prompt: str, new_tokens: int) -> Report:
    host = ModelHost(settings, local_gpus(settings))
    try:
        host.catalog.configure(settings.model_copy(update={"aliases": {}}))  # once they are checked
        loader = host.loader
        for_base = _question(host, loader.base, prompt)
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
            settings.text_as_chat or isinstance(_question(host, loader.default, prompt), Chat),
            host.complete([Request(for_base, _greedy(new_tokens), BASE_NAME)])[0].text,
            [_try_adapter(host, *named, prompt, new_tokens) for named in artifacts.items()],
        )
    finally:
        host.close()


def _greedy(new_tokens: int, task_id: int | None = None) -> Options:
    return Options(max_new_tokens=new_tokens, do_sample=False, task_id=task_id)


def _question(host: ModelHost, loaded: LoadedAdapter, text: str) -> Prompt:
    """A chat model that is sent raw text continues it, which shows little of its adapter."""
    prompts = host.factory.prompts
    if loaded.adapter.classifier and not host.catalog.default.adapter.classifier:
        return text
    if prompts.expects_chat(loaded.text_config) and not loaded.adapter.classifier:
        return Chat([{"role": "user", "content": text}])
    return dict.fromkeys(prompts.fields, text)


def _try_adapter(
    host: ModelHost, name: str, artifact: Artifact, text: str, new_tokens: int
) -> AdapterReport:
    loaded, saved, base = host.catalog.acquire(name), read_adapter(artifact), host.loader.model
    adapted = loaded.adapter.model or apply_adapter(saved, base).model
    tasks = loaded.adapter.task_count
    request = Request(
        _question(host, loaded, text),
        _greedy(new_tokens, 0 if tasks else None),
        name,
        task="classify" if loaded.adapter.classifier else "generate",
    )
    row = host.factory.make(request, loaded)
    ours = first_logits(adapted, tuple(row.prompt), tasks)
    size = host.loader.base.adapter.vocabulary_size  # an adapter may add tokens
    plain = first_logits(base, tuple(min(token, size - 1) for token in row.prompt))
    shared, [result] = min(len(ours), len(plain)), host.complete([request])
    hidden = [u.token for u in result.updates if u.token.special and u.token.id not in row.eos_ids]
    return AdapterReport(
        **vars(loaded.info),
        memory_bytes=sum(tensor.nbytes for tensor in saved.tensors.values()),
        answer=result.updates[0].token.text if result.classification else result.text,
        logit_difference=float((ours[:shared] - plain[:shared]).abs().max()),
        lost_tokens=sorted({token.text for token in hidden if token.text not in result.text}),
    )
