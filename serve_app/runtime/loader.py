"""Load the base once, choose its engine, and make each adapter ready for the engine that fits."""

import logging
import threading
from dataclasses import dataclass
from typing import Any

from serve_app.artifacts.adapter_files import SavedAdapter, read_adapter
from serve_app.artifacts.base_model import load_base
from serve_app.artifacts.locate import Artifact, locate, locate_base
from serve_app.artifacts.peft_adapter import apply_adapter
from serve_app.artifacts.plain_lora import NotPlainLoraError, plain_lora
from serve_app.artifacts.views import make_view
from serve_app.engine import limits
from serve_app.engine.assembly import ContinuousOptions, build_continuous
from serve_app.engine.blocks import BLOCK_SIZE
from serve_app.engine.continuous import ContinuousEngine
from serve_app.engine.forward import UnsupportedError
from serve_app.engine.padded import PaddedEngine, hand_over_decoding, virtual_tokens
from serve_app.engine.row import Weights
from serve_app.errors import LoadError
from serve_app.messages import BASE_NAME, AdapterInfo
from serve_app.runtime.voice import Voice, Voices
from serve_app.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Served:
    """The base or one adapter, ready to run."""

    name: str
    weights: Weights
    voice: Voice
    context_length: int
    vocabulary_size: int
    decoder_start: int | None
    """The first token of an encoder-decoder model's answer; None for other models."""
    device: str
    info: AdapterInfo | None = None


@dataclass(frozen=True)
class _ReadAdapter:
    artifact: Artifact
    saved: SavedAdapter
    as_lora: Weights | None
    reason: str
    """Why `as_lora` is set, or is not."""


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

        # Only views of this model ever run, so it is safe to copy at any time.
        self.model = load_base(
            self.base_artifact,
            gpus,
            settings.dtype,
            settings.quantization,
            settings.trust_remote_code,
        )
        spare_tokenizer = self.artifact.tokenizer_folder
        self._voices = Voices(settings, self.model, self.base_artifact, spare_tokenizer)
        hand_over_decoding(self.model)
        self._one_peft_load = threading.Lock()

        context = limits.context_length(self.model.config)
        self._context_length = min(context, settings.max_total_tokens or context)
        batching = settings.batching
        self.padded = PaddedEngine(
            self._context_length, batching.max_batch_size, batching.max_running_adapters
        )
        own = self._read(self.artifact) if self.artifact.kind == "adapter" else None
        self.continuous, self.engine_reason = self._choose_engine(settings, own)
        self._lone_row = self.continuous.runner.lone_row if self.continuous else None
        self.engine = "continuous" if self.continuous else "padded"
        logger.info("Engine: %s, because %s.", self.engine, self.engine_reason)

        weights = Weights(BASE_NAME, model=None if self.continuous else make_view(self.model))
        self.base = self._served(self.base_artifact.name, weights, self._voices.base)
        self.default = self.base
        if own:
            name = self.artifact.name
            is_taken = name in (BASE_NAME, self.base.name, *settings.adapters)
            self.default = self._serve_adapter("default" if is_taken else name, own)

    def load_adapter(self, name: str, artifact: Artifact) -> Served:
        return self._serve_adapter(name, self._read(artifact))

    def describe_engine(self) -> str:
        """`engine_reason`, and what has happened since start-up."""
        lone_row = self._lone_row
        return f"{self.engine_reason}; {lone_row.status}" if lone_row else self.engine_reason

    def close(self) -> None:
        if self._lone_row:
            self._lone_row.close()

    def _read(self, artifact: Artifact) -> _ReadAdapter:
        saved = read_adapter(artifact)
        try:
            weights = Weights(saved.digest, lora=plain_lora(saved, self.model))
        except NotPlainLoraError as error:
            return _ReadAdapter(artifact, saved, None, str(error))
        return _ReadAdapter(artifact, saved, weights, "it is a plain LoRA")

    def _serve_adapter(self, name: str, adapter: _ReadAdapter) -> Served:
        saved, voice = adapter.saved, self._voices.of_adapter(adapter.artifact)
        weights, reason = adapter.as_lora, adapter.reason
        if not self.continuous:
            weights, reason = None, self.engine_reason
        if weights is None:
            with self._one_peft_load:
                weights = Weights(saved.digest, model=apply_adapter(saved, self.model))

        # Both ways of loading refuse an adapter with any tensor left over.
        count, rank = len(saved.tensors), getattr(saved.config, "r", None)
        engine = "continuous" if weights.model is None else "padded"
        info = AdapterInfo(name, saved.method, rank, count, count, engine, reason)
        logger.info(
            "Adapter %r (%s): %d of %d tensors applied. Engine: %s, because %s.",
            *(name, saved.method, count, count, engine, reason),
        )
        named = (saved.config.base_model_name_or_path or "").replace("\\", "/").rstrip("/")
        if named and named.split("/")[-1] != self.base_artifact.name.split("/")[-1]:
            logger.warning(
                "Adapter %r was trained on %r, and is served on %r. If these differ by more "
                "than their names, its answers will be wrong.",
                *(name, named, self.base_artifact.name),
            )
        return self._served(name, weights, voice, info)

    def _choose_engine(
        self, settings: Settings, own: _ReadAdapter | None
    ) -> tuple[ContinuousEngine | None, str]:
        if settings.engine == "padded":
            return None, "the settings ask for it"
        # Chosen once and never by the traffic, so that no answer depends on other requests.
        sole = own.as_lora if own else Weights(BASE_NAME)
        if settings.adapters or settings.adapter_dir:
            sole = None
        options = ContinuousOptions(
            context_length=self._context_length,
            max_rows=settings.batching.max_running_rows,
            max_adapters=settings.batching.max_running_adapters,
            step_tokens=settings.batching.max_step_tokens,
            kv_tokens=settings.kv_cache_tokens,
            prefix_cache=settings.prefix_cache,
            tuning=settings.tuning,
            gpu_share=1 if settings.num_gpus == "auto" else min(1, settings.num_gpus),
            only_adapter=sole if own else None,
            compile_for=sole if settings.compile else None,
        )
        try:
            return build_continuous(self.model, options)
        except UnsupportedError as error:
            if settings.engine == "continuous":
                raise LoadError(
                    f"The continuous engine cannot serve this model, because {error}. "
                    "Set `engine: auto`."
                ) from None
            return None, str(error)

    def _served(
        self, name: str, weights: Weights, voice: Voice, info: AdapterInfo | None = None
    ) -> Served:
        context = self._context_length - virtual_tokens(weights.model)
        if self.continuous and weights.model is None:
            context = min(context, self.continuous.scheduler.pool.size * BLOCK_SIZE)
        model: Any = self.model if weights.model is None else weights.model
        start = None
        if model.config.is_encoder_decoder:
            config = self.model.generation_config
            start = config.decoder_start_token_id
            start = config.bos_token_id if start is None else start
        size = model.config.get_text_config().vocab_size
        return Served(name, weights, voice, context, size, start, str(self.model.device), info)
