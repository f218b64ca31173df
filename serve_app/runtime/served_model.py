"""What a replica loads once: the base, its engines, and the adapter in `model`."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from serve_app.adapters.peft.lowering import why_never_batched
from serve_app.adapters.rescaled.policy import Rescaling
from serve_app.base import limits
from serve_app.base.encoders import first_position, hears_speech, is_encoder
from serve_app.base.lazy import weight_bytes
from serve_app.base.load import Base, load_base
from serve_app.base.split.loading import SplitPlan
from serve_app.engine.assembly import Engines
from serve_app.engine.first_pass import NotFiniteError, first_logits, sample_tokens
from serve_app.engine.options import EngineOptions
from serve_app.engine.process import import_bitsandbytes_meanwhile
from serve_app.engine.proofs import Proofs
from serve_app.errors import LoadError
from serve_app.files.audio import require_the_decoder
from serve_app.files.locate import Artifact, fetch, fetch_side_files
from serve_app.files.resolve import Resolved
from serve_app.files.sources import read_json
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.findings import Code, Finding, enforce, refuse_unless_allowed
from serve_app.messages import BASE_NAME
from serve_app.ranks.leader import Leader
from serve_app.runtime.image_memory import bytes_for_images, keeps_room_for_images
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.loaders import AdapterLoader
from serve_app.runtime.splitting import start_ranks
from serve_app.settings import Settings
from serve_app.settings.engine import EngineSettings
from serve_app.text.config import TextConfigs
from serve_app.text.generation_config import unapplied_settings

logger = logging.getLogger(__name__)

_STEER_THE_KERNELS = {*EngineSettings.model_fields, "quantization", "weights"}


class ServedModel:
    """Adapters load at once. Rows run after `start`, which gives the KV cache what is left."""

    def __init__(
        self,
        settings: Settings,
        resolved: Resolved,
        artifact: Artifact,
        gpus: int,
        leader: Leader,
        keeps_proofs: bool = False,
    ) -> None:
        """`artifact` has the files of `model`."""
        self._settings = settings
        self.artifact = artifact
        base_artifact = fetch(resolved.base) if self.artifact.kind == "adapter" else self.artifact
        refuse_unless_allowed({*self.artifact.findings, *base_artifact.findings}, settings.allow)
        if self.artifact.checkpoint:
            logger.info("Serving %s of %s.", self.artifact.checkpoint, self.artifact.name)

        logger.info("Loading the weights of %s.", base_artifact.name)
        plan = start_ranks(leader, settings, base_artifact, gpus)
        self.base = _load_base(base_artifact, gpus, settings, plan)
        model = self.base.model
        if hears_speech(model.config):
            require_the_decoder()
        proofs = None
        if keeps_proofs and not settings.trust_remote_code:  # which could change unseen
            steering = settings.model_dump_json(include=_STEER_THE_KERNELS)
            subject = f"{self.base.version} {model.dtype} {gpus} {steering}"
            proofs = Proofs(subject, model.device)
        if not (proofs and proofs.are_from_an_earlier_start):  # else PEFT may not be needed
            import_bitsandbytes_meanwhile()
        original = fetch(resolved.original) if resolved.original else None
        rescaling = Rescaling(self.base, resolved.base.location, original)
        tokenizer_folder = _tokenizer_folder(resolved, base_artifact, self.artifact)
        self.text_configs = TextConfigs(settings, self.base, tokenizer_folder)
        generation_config = self.text_configs.base.generation_config
        findings = (*base_artifact.findings, *self.base.findings)
        if self.base.generates:
            findings += tuple(
                unapplied_settings(
                    base_artifact.name, generation_config, hears_speech(model.config)
                )
            )
        enforce(findings, settings.allow)

        context_length = limits.context_length(model.config) - first_position(model)
        self._options = engine_options(settings, context_length)
        processor = self.text_configs.base.images
        if processor and gpus and keeps_room_for_images(settings):
            image_bytes = bytes_for_images(self.base, processor, self._options.context_length)
            self._options = replace(self._options, image_bytes=image_bytes)
        self.engines = Engines(model, self._options, settings.engine, proofs)
        self.loader = AdapterLoader(
            settings, self.base, self.engines, self.text_configs, rescaling, proofs
        )
        head = self.loader.heads.of_base
        text_config = self.text_configs.base
        self.bare = LoadedAdapter(
            name=base_artifact.name,
            version=self.base.version,
            engine=self.engines.default,
            admission=self.engines.admit_base(),
            text_config=replace(text_config, appends_eos=False) if head else text_config,
            head=head,
            findings=findings,
        )
        """The base without any adapter."""
        self.default = self.bare
        """What `model` names."""
        if self.artifact.kind == "adapter":
            is_taken = self.artifact.name in (BASE_NAME, self.bare.name, *settings.adapters)
            name = "default" if is_taken else self.artifact.name
            self.default = self.loader.load(name, self.artifact, chose_the_base=True)
        self.findings = list(findings)
        """The base's. Each adapter has its own."""

    @property
    def adapter_bytes(self) -> int:
        """The budget for adapters that are loaded and idle."""
        plan = self.engines.default.limits.memory_plan
        planned = plan.adapter_bytes if plan else weight_bytes(self.base.model)
        return self._settings.batching.max_adapter_bytes or planned

    def start(self, loaded: Iterable[LoadedAdapter]) -> None:
        has_padded = any(each.engine is not self.engines.default for each in loaded)
        self.engines.start(has_padded or _holds_a_padded_method(self._settings.adapter_dir))
        held = self.bare.context_length
        if held < self._options.context_length and not self._settings.kv_cache_tokens:
            message = (
                f"Memory holds a context of {held} tokens, and the model's is "
                f"{self._options.context_length}. Set `quantization`, or give it more memory."
            )
            self.findings.append(Finding(Code.SHORT_CONTEXT, message))
            enforce(self.findings[-1:], self._settings.allow)


def engine_options(settings: EngineSettings, context_length: int) -> EngineOptions:
    return EngineOptions(
        context_length=min(context_length, settings.max_total_tokens or context_length),
        max_rows=settings.batching.max_running_rows,
        max_adapters=settings.batching.max_running_adapters,
        max_padded_rows=settings.batching.max_batch_size,
        adapter_bytes=settings.batching.max_adapter_bytes,
        step_tokens=settings.batching.max_step_tokens,
        kv_tokens=settings.kv_cache_tokens,
        prefix_cache=bool(settings.prefix_cache),
        speculation=settings.speculation,
        tuning=settings.tuning,
        gpu_share=1 if settings.num_gpus == "auto" else min(1, settings.num_gpus),
    )


def _load_base(artifact: Artifact, gpus: int, settings: Settings, plan: SplitPlan | None) -> Base:
    def load(dtype: str) -> Base:
        how = (dtype, settings.quantization, settings.trust_remote_code)
        if plan is None:
            return load_base(artifact, gpus, *how)
        base = plan.ranks.mirror(load_base, artifact, min(gpus, 1), *how, plan)
        plan.ranks.mirror(getattr, base, "model")
        return base

    base = load(settings.dtype)
    model = base.model
    if settings.dtype == "auto" and is_encoder(model.config) and model.dtype == torch.float16:
        try:
            first_logits(model, sample_tokens(model))
        except NotFiniteError:
            logger.info("The encoder overflows in float16, so it runs in float32.")
            return load("float32")
    return base


def _tokenizer_folder(resolved: Resolved, base: Artifact, model: Artifact) -> Path:
    if resolved.tokenizer:
        return fetch_side_files(resolved.tokenizer.open())
    folder = base.tokenizer_folder or model.tokenizer_folder
    if folder is None:
        raise LoadError(
            f"{base.folder} holds no tokenizer. Set `tokenizer` to the folder or hub id of the "
            "one that it was trained with."
        )
    return folder


def _holds_a_padded_method(adapter_dir: str | None) -> bool:
    if not adapter_dir:
        return False
    for file in Path(adapter_dir).expanduser().glob(f"*/{CONFIG_FILE['adapter']}"):
        with suppress(LoadError, OSError):  # loading it will say why
            if why_never_batched(read_json(file)):
                return True
    return False
