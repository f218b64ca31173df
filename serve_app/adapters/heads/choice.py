"""Which head a full model or an adapter has. Its files say, and nothing is guessed from a name."""

from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from serve_app.adapters.heads.kinds import Classifier, Embedder, Head
from serve_app.adapters.heads.on_decoders import decoder_classifier, split_head
from serve_app.adapters.heads.on_encoders import encoder_classifier, label_count, with_head
from serve_app.adapters.heads.sentence_files import (
    SentenceFiles,
    as_cross_encoder,
    read_sentence_files,
)
from serve_app.adapters.peft.lowering import PREFIX_METHODS
from serve_app.adapters.read import SavedAdapter
from serve_app.base.encoders import is_encoder
from serve_app.base.load import Base
from serve_app.base.saved_heads import saved_class
from serve_app.errors import LoadError, summary
from serve_app.files.locate import Artifact
from serve_app.messages import Task

_CLASSIFYING: dict[str | None, Task] = {
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "tag",
    "QUESTION_ANS": "extract",
}


@dataclass(frozen=True)
class HeadPlan:
    """What an adapter's files say about its head."""

    files: SentenceFiles | None
    labels_for: Task | None
    """None unless it has labels, of its own or of its base's."""
    is_adapted: bool
    """An encoder's head has several layers, which an adapter may change like any others."""


class Heads:
    """Those of one base and its adapters."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._is_encoder = is_encoder(base.model.config)
        self._files = read_sentence_files(base.artifact.folder, base.model.device)
        self.of_base = self._of_base()

    def plan(self, artifact: Artifact, saved: SavedAdapter) -> HeadPlan:
        files = self._files_of(artifact, saved)
        task = self._classifying(saved, files)
        return HeadPlan(files, task, is_adapted=self._is_encoder and task is not None)

    def of_adapter(
        self,
        plan: HeadPlan,
        artifact: Artifact,
        saved: SavedAdapter,
        adapted: PreTrainedModel | None,
        tokenizer_pad_id: int | None,
    ) -> Head | None:
        """`adapted` is the model from `to_adapt`, with the adapter applied, if there was one."""
        if plan.labels_for is None:
            return self._without_labels(artifact, saved, plan.files)
        if self._is_encoder:
            head = encoder_classifier(artifact, adapted, plan.labels_for)
        else:
            head = self._on_a_decoder(artifact, saved, tokenizer_pad_id, plan.labels_for)
        if saved.task == "QUESTION_ANS":  # PEFT's class for it drops them, in training too
            head = replace(head, takes_token_types=False)
        if plan.files and not plan.files.head:
            return as_cross_encoder(head, plan.files)
        return head

    def to_adapt(
        self, plan: HeadPlan, artifact: Artifact, saved: SavedAdapter, base: PreTrainedModel
    ) -> PreTrainedModel:
        """The model that the adapter was trained on."""
        if not (plan.is_adapted and plan.labels_for):
            return base
        saved_head = self._base.saved_head
        labels = label_count(saved.tensors) or label_count(saved_head) or 1
        return with_head(base, plan.labels_for, labels, saved_head, artifact)

    def _of_base(self) -> Head | None:
        base = self._base
        files = self._files
        if files and files.head:
            return self._finished(files.head, files, base.artifact)
        task = self._bases_task()
        if task is None:
            return None if base.generates else self._default_embedder()
        if self._is_encoder:
            labels = label_count(base.saved_head) or 1
            model = with_head(base.model, task, labels, base.saved_head, base.artifact)
            head = encoder_classifier(base.artifact, model, task)
        else:
            _, tensors = split_head(base.saved_head)
            head = decoder_classifier(base.artifact, tensors, base.model, None, task)
        return as_cross_encoder(head, files) if files else head

    def _bases_task(self) -> Task | None:
        name = saved_class(self._base.model.config)
        if name.endswith("ForTokenClassification"):
            return "tag"
        if name.endswith("ForQuestionAnswering") and self._is_encoder:
            return "extract"
        return "classify" if name.endswith("ForSequenceClassification") else None

    def _files_of(self, artifact: Artifact, saved: SavedAdapter) -> SentenceFiles | None:
        """An adapter that has none of its own was trained within its base's."""
        for folder in artifact.config_folders:
            files = read_sentence_files(folder, self._base.model.device)
            if files:
                return files
        embeds = self._files and isinstance(self._files.head, Embedder)
        return None if embeds and saved.task not in (None, "FEATURE_EXTRACTION") else self._files

    def _classifying(self, saved: SavedAdapter, files: SentenceFiles | None) -> Task | None:
        if files and files.head and not saved.head:
            return None
        if saved.task in _CLASSIFYING:
            return _CLASSIFYING[saved.task]
        if saved.head or files or (self._is_encoder and label_count(saved.tensors)):
            return self._bases_task() or "classify"
        prefix = f"base_model.model.{self._base.model.base_model_prefix}."
        had_the_head = any(name.startswith(prefix) for name in saved.tensors)
        return self._bases_task() if had_the_head else None

    def _without_labels(
        self, artifact: Artifact, saved: SavedAdapter, files: SentenceFiles | None
    ) -> Head | None:
        if files and files.head:
            return self._finished(files.head, files, artifact)
        if saved.task == "FEATURE_EXTRACTION" or (saved.task is None and not self._base.generates):
            return self._default_embedder()
        if not self._base.generates:
            raise LoadError(
                f"The adapter in {artifact.folder} generates text, and its base cannot. Set "
                "`base_model` to the model that it was trained on."
            )
        return None

    def _on_a_decoder(
        self, artifact: Artifact, saved: SavedAdapter, tokenizer_pad_id: int | None, task: Task
    ) -> Classifier:
        if getattr(saved.config, "alora_invocation_tokens", None):
            raise LoadError(
                f"The classifier in {saved.folder} is an aLoRA, which PEFT applies only to models "
                "that generate. Train it without alora_invocation_tokens."
            )
        tensors = saved.head or split_head(self._base.saved_head)[1]
        head = decoder_classifier(artifact, tensors, self._base.model, tokenizer_pad_id, task)
        # With virtual embeddings PEFT passes no ids, so transformers cannot tell what is padding.
        hides_ids = saved.config.is_prompt_learning and saved.method not in PREFIX_METHODS
        return replace(head, pad_id=None) if hides_ids else head

    def _default_embedder(self) -> Embedder:
        """As sentence-transformers chooses for a model without its files."""
        config = self._base.model.config
        is_causal = saved_class(config).endswith("ForCausalLM") and getattr(
            config, "is_causal", True
        )
        return Embedder(poolings=["lasttoken" if is_causal else "mean"])

    def _finished(self, head: Head, files: SentenceFiles, artifact: Artifact) -> Head:
        """Raises LoadError unless it fits the base."""
        model = self._base.model
        config = model.config.get_text_config()
        try:
            if isinstance(head, Classifier):
                head(torch.zeros(1, config.vocab_size))
                return as_cross_encoder(head, files)
            head(torch.ones(2, config.hidden_size, device=model.device), prompt_tokens=0)
        except (RuntimeError, IndexError, TypeError) as error:
            raise LoadError(
                f"The stages in {artifact.folder} do not fit the base: {summary(error, 200)}"
            ) from None
        return head
