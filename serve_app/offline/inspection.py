"""Load a model as the server would, and report what it is and what its adapters do."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from serve_app.adapters.peft.lowering import whole_model
from serve_app.adapters.peft.rewrites import unpark
from serve_app.base.lazy import weight_bytes
from serve_app.engine.first_pass import first_logits
from serve_app.engine.memory_plan import MemoryPlan
from serve_app.events import Classification, Embedded, Extracted, Pooled, Tagged
from serve_app.files.audio import silence
from serve_app.files.locate import Artifact, fetch
from serve_app.files.resolve import Resolved
from serve_app.files.versions import deciding_files
from serve_app.findings import Finding
from serve_app.info import AdapterInfo, ModelInfo
from serve_app.messages import BASE_NAME, Audio, Chat, Options, Pair, Prompt, RowSpec
from serve_app.runtime.described import Described
from serve_app.runtime.gpus import local_gpus
from serve_app.runtime.host import ModelHost
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.parts import Parts
from serve_app.settings import Settings
from serve_app.text.encoding import encode_text


@dataclass(frozen=True)
class AdapterReport(AdapterInfo):
    memory_bytes: int
    answer: str
    """Of one that does not generate, a summary."""
    other_answer: str | None
    """To the prompt in its other form, a chat or text. None if it has only one."""
    logit_difference: float
    """The largest change that it makes to a logit of the first token, in plain PEFT."""


@dataclass(frozen=True)
class Report:
    kind: str
    checkpoint: str | None
    model: ModelInfo
    findings: Sequence[Finding]
    weights_bytes: int
    kv_bytes_per_token: int | None
    memory_plan: MemoryPlan | None
    prompt: str
    sent_as_chat: bool
    base_answer: str
    base_other_answer: str | None
    adapters: list[AdapterReport]


def inspect(
    settings: Settings,
    resolved: Resolved,
    prompt: str,
    new_tokens: int,
    speech: Audio | None = None,
) -> Report:
    with closing(ModelHost(settings, local_gpus(settings), resolved)) as host:
        host.changes.configure(settings.model_copy(update={"aliases": {}}))  # once they are checked
        model = host.model
        artifacts = {name: fetch(pin) for name, pin in resolved.adapters.items()}
        if model.artifact.kind == "adapter":
            artifacts = {model.default.name: model.artifact, **artifacts}
        info = host.info()
        if info.task == "transcribe":
            prompt = "your recording" if speech else "a second of silence; give a file with --audio"
            speech = speech or Audio(silence())
        trial = _Trial(host, settings, prompt, new_tokens, speech)
        plan = model.engines.default.limits.memory_plan
        return Report(
            kind=model.artifact.kind,
            checkpoint=model.artifact.checkpoint,
            model=info,
            findings=info.findings,
            weights_bytes=weight_bytes(model.base.model),
            kv_bytes_per_token=plan.kv_bytes // plan.kv_tokens if plan and plan.kv_tokens else None,
            memory_plan=plan,
            prompt=prompt,
            sent_as_chat=settings.text_as_chat,
            base_answer=trial.answer(trial.as_served(BASE_NAME, model.bare)),
            base_other_answer=trial.other_answer(BASE_NAME, model.bare),
            adapters=[trial.report(name, artifact) for name, artifact in artifacts.items()],
        )


@dataclass(frozen=True)
class _Trial:
    """Puts one prompt to the base and to each adapter."""

    host: ModelHost
    settings: Settings
    text: str
    new_tokens: int
    speech: Audio | None

    def report(self, name: str, artifact: Artifact) -> AdapterReport:
        loaded = self.host.catalog.acquire(name)
        described = self.host.model.loader.describer.describe(
            name, artifact, deciding_files(artifact)
        )
        spec = self.as_served(name, loaded)
        made = self.host.factory.make(spec, loaded)
        row = made.rows[0] if isinstance(made, Parts) else made
        prompt_ids = row.opening if self.speech else row.prompt
        return AdapterReport(
            **vars(loaded.info),
            memory_bytes=sum(tensor.nbytes for tensor in described.saved.tensors.values()),
            answer=self.answer(spec),
            other_answer=self.other_answer(name, loaded),
            logit_difference=self._logit_difference(described, prompt_ids),
        )

    def as_served(self, name: str, loaded: LoadedAdapter) -> RowSpec:
        """The row that `POST /` would make of the text."""
        if self.speech:
            return replace(self._spec(self.speech, name, loaded), task="transcribe")
        if loaded.task == "extract":
            return self._spec({"question": "What happened?", "context": self.text}, name, loaded)
        if loaded.task == "rerank":
            return self._spec(Pair(self.text, self.text), name, loaded)
        if loaded.task == "tag" or (loaded.head and not self.host.model.default.head):
            return self._spec(self.text, name, loaded)
        return self._spec(dict.fromkeys(self.host.factory.prompts.fields, self.text), name, loaded)

    def answer(self, spec: RowSpec) -> str:
        [result] = self.host.complete([spec])
        return _summary(result.pooled) if result.pooled else result.text

    def other_answer(self, name: str, loaded: LoadedAdapter) -> str | None:
        config = loaded.text_config
        if loaded.task != "generate" or self.settings.prompt_template or not config.chat_template:
            return None
        prompt: Prompt = Chat([{"role": "user", "content": self.text}])
        if self.settings.text_as_chat:
            prompt = encode_text(self.text, config)
        return self.answer(self._spec(prompt, name, loaded))

    def _spec(self, prompt: Prompt, name: str, loaded: LoadedAdapter) -> RowSpec:
        options = Options(max_new_tokens=self.new_tokens, do_sample=False, task_id=0)
        return RowSpec(prompt, options, name, task=loaded.task)

    def _logit_difference(self, described: Described, ids: list[int]) -> float:
        if described.changes_only_towers:
            return 0
        applied = self.host.model.loader.peft_road.convert(described)
        whole = whole_model(applied.model, described.saved.digest)
        unpark(whole.model)
        adapted = first_logits(whole.model, tuple(ids), whole.task_count)
        size = self.host.model.bare.adapter.vocabulary_size  # an adapter may add tokens
        plain = first_logits(applied.base, tuple(min(token, size - 1) for token in ids))
        shared = min(len(adapted), len(plain))
        return float((adapted[:shared] - plain[:shared]).abs().max())


def _summary(found: Pooled) -> str:
    if isinstance(found, Embedded):
        first = ", ".join(f"{value:.3f}" for value in found.values[:4])
        return f"{len(found.values)} numbers: {first}, ..."
    if isinstance(found, Extracted):
        return str(found.answers[0]["answer"])
    if isinstance(found, Tagged):
        entities = (f"{each['word']} ({each['entity_group']})" for each in found.entities)
        return ", ".join(entities) or "no entities"
    if isinstance(found, Classification) and len(found.labels) > 1:
        return found.label
    return f"a logit of {found.logits[0]:.3f}" if isinstance(found, Classification) else ""
