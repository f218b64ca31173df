"""Load the base once, choose its engine, and make each adapter ready for the engine that fits."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from serve_app.adapters.adapter import Adapter, Classifier
from serve_app.adapters.heads import read_classifier
from serve_app.adapters.peft.apply import apply_adapter
from serve_app.adapters.peft.lowering import (
    PREFIX_METHODS,
    base_adapter,
    whole_model,
    why_never_batched,
)
from serve_app.adapters.read import SavedAdapter, read_adapter
from serve_app.base import limits
from serve_app.base.leftovers import warn_of_another_config, warn_of_unused_files
from serve_app.base.load import load_base
from serve_app.base.views import make_view
from serve_app.engine.assembly import ContinuousOptions, build_continuous
from serve_app.engine.continuous.engine import ContinuousEngine
from serve_app.engine.interface import Engine
from serve_app.engine.padded.engine import PaddedEngine, hand_over_decoding
from serve_app.engine.padded.padding import longest_padded_row
from serve_app.engine.probe import lower_and_check
from serve_app.errors import LoadError, UnsupportedError, listed
from serve_app.files.locate import Artifact, locate, locate_base
from serve_app.files.sources import read_json
from serve_app.files.versions import content_version
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.messages import BASE_NAME, AdapterInfo
from serve_app.runtime.first_pass import NO_EFFECT, first_logits, sample_tokens
from serve_app.settings import Settings
from serve_app.text.config import TextConfig, TextConfigs

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """The base or one adapter, ready to run."""

    name: str
    version: str
    adapter: Adapter
    engine: Engine
    text_config: TextConfig
    context_length: int
    decoder_start: int | None
    """The first token of an encoder-decoder model's answer; None for other models."""
    device: str
    info: AdapterInfo | None = None
    resident_bytes: int = 0
    """What PEFT's own modules hold on the device for as long as it is loaded."""


def on_own_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Call it on a thread that then ends, and takes its OpenMP pool with it.

    While a second pool exists, the engine's pool sleeps between kernels, which slows every step.
    """
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(function, *arguments).result()


def continuous_options(settings: Settings, context_length: int) -> ContinuousOptions:
    return ContinuousOptions(
        context_length=context_length,
        max_rows=settings.batching.max_running_rows,
        max_adapters=settings.batching.max_running_adapters,
        adapter_bytes=settings.batching.max_adapter_bytes,
        step_tokens=settings.batching.max_step_tokens,
        kv_tokens=settings.kv_cache_tokens,
        prefix_cache=settings.prefix_cache,
        speculation=settings.speculation,
        tuning=settings.tuning,
        gpu_share=1 if settings.num_gpus == "auto" else min(1, settings.num_gpus),
    )


class Loader:
    def __init__(self, settings: Settings, gpus: int) -> None:
        self.artifact = locate(
            settings.model, settings.revision, settings.checkpoint, settings.weights
        )
        self.base_artifact = self.artifact
        if self.artifact.kind == "adapter":
            self.base_artifact = locate_base(self.artifact, settings.base_model)
        elif settings.base_model:
            logger.warning("`base_model` is not used: `model` is a full model.")
        if self.artifact.checkpoint:
            logger.info("Serving %s of %s.", self.artifact.checkpoint, self.artifact.name)

        warn_of_unused_files(self.base_artifact)
        logger.info("Loading the weights of %s.", self.base_artifact.name)
        # Only views of this model ever run, so it is safe to copy at any time.
        self.model = load_base(
            self.base_artifact,
            gpus,
            settings.dtype,
            settings.quantization,
            settings.trust_remote_code,
        )
        spare_tokenizer = self.artifact.tokenizer_folder
        self._text_configs = TextConfigs(settings, self.model, self.base_artifact, spare_tokenizer)
        hand_over_decoding(self.model)
        self._one_peft_load = threading.Lock()

        context = limits.context_length(self.model.config)
        self._context_length = min(context, settings.max_total_tokens or context)
        self._base_logits = functools.lru_cache(4)(functools.partial(first_logits, self.model))
        self._base_logits(sample_tokens(self.model))
        self.continuous, self.engine_reason = self._choose_engine(settings)
        self.padded = PaddedEngine(
            self._context_length,
            # A model that has passed the continuous engine's probe has no trouble with padding.
            longest_padded_row(self.model, probe=not self.continuous),
            settings.batching.max_batch_size,
            settings.batching.max_running_adapters,
        )
        self.engine = "continuous" if self.continuous else "padded"
        self.engines: list[Engine] = [each for each in (self.continuous, self.padded) if each]
        logger.info("Engine: %s, because %s.", self.engine, self.engine_reason)
        self.memory_plan = self.continuous.memory_plan if self.continuous else None
        if self.memory_plan:
            logger.info("Memory on %s, %s.", self.model.device, self.memory_plan)

        bare = base_adapter(self.model)
        if not self.continuous:
            bare = whole_model(make_view(self.model), BASE_NAME)
        name, version = self.base_artifact.name, content_version(self.base_artifact)
        self.base = self.default = self._loaded(
            name, version, bare, self.engines[0], self._text_configs.base
        )
        if self.artifact.kind == "adapter":
            name = self.artifact.name
            is_taken = name in (BASE_NAME, self.base.name, *settings.adapters)
            self.default = self.load_adapter("default" if is_taken else name, self.artifact)

    def load_adapter(self, name: str, artifact: Artifact) -> LoadedAdapter:
        return on_own_thread(self._load_adapter, name, artifact)

    def _load_adapter(self, name: str, artifact: Artifact) -> LoadedAdapter:
        saved, text_config = read_adapter(artifact), self._text_configs.of_adapter(artifact)
        warn_of_unused_files(artifact)
        warn_of_another_config(artifact, self.model)
        version = content_version(artifact)
        with self._one_peft_load:
            classifier = self._classifier(artifact, saved, text_config)
            applied = apply_adapter(saved, self.model)
            whole = whole_model(applied.model, saved.digest)
            self._try_out(name, saved, whole)
            adapter, engine, reason = self._choose_tier(whole)
        if classifier:
            adapter = adapter.with_classifier(classifier)
            text_config = replace(text_config, appends_eos=False)  # its inputs had it in training

        count = len(saved.tensors) + len(saved.head or ())
        rank, lost = getattr(saved.config, "r", None), applied.lost
        used = count - len(lost) - len(applied.harmless)
        engine_name = "padded" if engine is self.padded else "continuous"
        labels = classifier.labels if classifier else None
        info = AdapterInfo(
            name, saved.method, rank, used, count, engine_name, reason, version, labels
        )
        logger.info(
            "Adapter %r (%s, version %s): %d of %d tensors applied. Engine: %s, because %s.",
            *(name, saved.method, version, used, count, engine_name, reason),
        )
        if applied.harmless:
            logger.info("Adapter %r: text does not need %s.", name, listed(applied.harmless, 3))
        if lost:
            logger.warning("Adapter %r: PEFT did not keep the values of %s.", name, listed(lost, 3))
        self._warn_of_another_base(name, saved)
        return self._loaded(name, version, adapter, engine, text_config, info)

    def _classifier(
        self, artifact: Artifact, saved: SavedAdapter, text_config: TextConfig
    ) -> Classifier | None:
        if saved.head is None:
            return None
        if getattr(saved.config, "alora_invocation_tokens", None):
            raise LoadError(
                f"The classifier in {saved.folder} is an aLoRA, which PEFT applies only to models "
                "that generate. Train it without alora_invocation_tokens."
            )
        tokenizer = text_config.vocabulary.tokenizer
        own_pad_id = tokenizer.pad_token_id if artifact.tokenizer_folder else None
        classifier = read_classifier(artifact, saved.head, self.model, own_pad_id)
        # With virtual embeddings PEFT passes no ids, so transformers cannot tell what is padding.
        hides_ids = saved.config.is_prompt_learning and saved.method not in PREFIX_METHODS
        return replace(classifier, pad_id=None) if hides_ids else classifier

    def _try_out(self, name: str, saved: SavedAdapter, whole: Adapter) -> None:
        tokens = sample_tokens(self.model, saved.config)
        ours = first_logits(whole.model, tokens, whole.task_count, f"The adapter in {saved.folder}")
        if saved.head:  # which may be all that was trained
            return
        plain = self._base_logits(tokens)
        if ours.shape == plain.shape and (ours - plain).abs().max() < NO_EFFECT:
            is_off = getattr(saved.config, "lora_alpha", None) == 0
            cause = "Its lora_alpha is 0." if is_off else "Was it saved before it was trained?"
            logger.warning("Adapter %r changes nothing. %s", name, cause)

    def _choose_tier(self, whole: Adapter) -> tuple[Adapter, Engine, str]:
        if not self.continuous:
            return whole, self.padded, self.engine_reason
        try:
            adapter, reason = lower_and_check(whole, self.model, self.continuous.model)
        except UnsupportedError as error:
            return whole, self.padded, str(error)
        return adapter, self.continuous, reason

    def _choose_engine(self, settings: Settings) -> tuple[ContinuousEngine | None, str]:
        if settings.engine == "padded":
            return None, "the settings ask for it"
        logger.info("Checking the kernels against PEFT. The first start also compiles them.")
        options = continuous_options(settings, self._context_length)
        options = replace(options, has_padded_rows=self._expects_padded_rows(settings))
        try:
            return build_continuous(self.model, options)
        except UnsupportedError as error:
            if settings.engine == "continuous":
                raise LoadError(
                    f"The continuous engine cannot serve this model, because {error}. "
                    "Set `engine: auto`."
                ) from None
            return None, str(error)

    def _expects_padded_rows(self, settings: Settings) -> bool:
        folders = [self.artifact.folder] if self.artifact.kind == "adapter" else []
        for spec in settings.adapters.values():
            with suppress(LoadError):  # loading it says why, unless `user_config` replaces it
                folders.append(locate(spec, wanted="adapter").folder)
        return any(why_never_batched(read_json(each / CONFIG_FILE["adapter"])) for each in folders)

    def _warn_of_another_base(self, name: str, saved: SavedAdapter) -> None:
        named = (saved.config.base_model_name_or_path or "").replace("\\", "/").rstrip("/")
        if named and named.split("/")[-1] != self.base_artifact.name.split("/")[-1]:
            logger.warning(
                "Adapter %r was trained on %r, and is served on %r. If these differ by more "
                "than their names, its answers will be wrong.",
                *(name, named, self.base_artifact.name),
            )

    def _loaded(
        self,
        name: str,
        version: str,
        adapter: Adapter,
        engine: Engine,
        text_config: TextConfig,
        info: AdapterInfo | None = None,
    ) -> LoadedAdapter:
        context, start = self._context_length, None
        if batch := engine.stats().batch:
            context = min(context, batch.kv_tokens_total)
        if self.model.config.is_encoder_decoder:
            config = self.model.generation_config
            start = config.decoder_start_token_id
            start = config.bos_token_id if start is None else start
        context -= adapter.virtual_tokens
        device = str(self.model.device)
        modules = [adapter.model, *adapter.layers.values(), *adapter.norms.values()]
        own = _storages(*(getattr(each, "func", each) for each in modules if each))
        shared = _storages(self.model)
        resident = sum(size for address, size in own.items() if address not in shared)
        return LoadedAdapter(
            name, version, adapter, engine, text_config, context, start, device, info, resident
        )


def _storages(*modules: Any) -> dict[int, int]:
    tensors = (tensor for each in modules for tensor in (*each.parameters(), *each.buffers()))
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
