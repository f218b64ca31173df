"""Everything about a model or adapter besides its weights: tokenizer, templates and defaults."""

import re
import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from transformers import PreTrainedConfig

from serve_app.base.encoders import hears_speech
from serve_app.base.load import Base
from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.files.locate import NAMED_TEMPLATES, Artifact
from serve_app.files.preflight import read_chat_template
from serve_app.files.versions import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    FilesChangedError,
    combined_digest,
    deciding_files,
    digests_of,
    side_digests_of,
    unchanged,
)
from serve_app.messages import Options
from serve_app.settings import Settings
from serve_app.text import files as text_files
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.generation_config import defaults_of, saved_generation_config
from serve_app.text.images import ImageProcessor
from serve_app.text.turns.formats import TurnFormat
from serve_app.text.turns.learning import turn_format

_RECENT_CONFIGS = 4
_FRAMING_IDS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")


@dataclass(frozen=True, eq=False)
class TextConfig:
    vocabulary: Vocabulary
    chat_template: ChatTemplate | None
    saved_template: ChatTemplate | None
    """The same, unless the setting `chat_template` has replaced it."""
    turns: TurnFormat
    control_ids: Mapping[str, int]
    """The added tokens that give a prompt or a turn its structure, by their text."""
    eos_ids: frozenset[int]
    appends_eos: bool
    """Whether the tokenizer ends a text with an EOS that no prompt had in training."""
    generation_config: dict[str, Any]
    defaults: Options
    decoder_start: int | None
    """The first token of an encoder-decoder's answer. None for other models."""
    images: ImageProcessor | None = None
    hears_speech: bool = False


class TextConfigs:
    """Builds each adapter's TextConfig on the base's. Identical files are loaded once."""

    def __init__(self, settings: Settings, base: Base, tokenizer_folder: Path) -> None:
        self._settings = settings
        self._model_config: PreTrainedConfig = base.model.config
        self._has_towers = base.towers is not None
        self._vocabularies = weakref.WeakValueDictionary[str, Vocabulary]()
        self._recent = LRUCache[Hashable, TextConfig](_RECENT_CONFIGS)
        self._lock = threading.Lock()
        self._chat_template = read_chat_template(settings.chat_template)
        generation_config = base.model.generation_config.to_dict()
        vocabulary = self._vocabulary(tokenizer_folder)
        self.base = self._text_config(base.artifact, vocabulary, generation_config)

    def of_adapter(self, adapter: Artifact, side_digests: Mapping[str, str]) -> TextConfig:
        """`side_digests` are the hashes of its files, other than its weights and its config."""
        beside_it = frozenset(name for name in side_digests if (adapter.folder / name).exists())
        key = (combined_digest(side_digests), beside_it, adapter.tokenizer_folder is None)
        with self._lock:
            config = self._recent.get(key)
        if config is None:
            with unchanged(adapter):
                config = self._read(adapter)
                # Other adapters with these digests will be given this config.
                if side_digests_of(adapter, deciding_files(adapter)) != side_digests:
                    raise FilesChangedError(adapter.name)
            with self._lock:
                self._recent[key] = config
        return config

    def _read(self, adapter: Artifact) -> TextConfig:
        vocabulary = self.base.vocabulary
        if adapter.tokenizer_folder and not self._settings.tokenizer:
            vocabulary = self._vocabulary(adapter.tokenizer_folder)
        generation_config = self.base.generation_config | saved_generation_config(adapter)
        return self._text_config(adapter, vocabulary, generation_config, self.base)

    def _text_config(
        self,
        artifact: Artifact,
        vocabulary: Vocabulary,
        generation_config: dict[str, Any],
        parent: TextConfig | None = None,
    ) -> TextConfig:
        tokenizer = vocabulary.tokenizer
        template = saved_template = self._saved_template(artifact, vocabulary, parent)
        if self._chat_template:
            template = ChatTemplate(self._chat_template, tokenizer, self._chat_template)
        template_text = template.default + template.for_tools if template else ""
        response_template = getattr(tokenizer, "response_template", None)
        turns = turn_format(template, response_template, vocabulary.added_ids, self._settings)
        eos_ids = frozenset().union(
            text_files.saved_eos_ids(artifact.folder, tokenizer),
            text_files.as_id_set(generation_config.get("eos_token_id")),
            text_files.as_id_set(tokenizer.eos_token_id),
            parent.eos_ids if parent else (),
        )
        framing_ids = text_files.as_id_set([generation_config.get(key) for key in _FRAMING_IDS])
        framing_ids &= vocabulary.special_ids
        framing_ids |= text_files.as_id_set(getattr(self._model_config, "image_token_id", None))
        plain = tokenizer.encode("a", add_special_tokens=False)
        wrapped = tokenizer.encode("a", add_special_tokens=True)
        ends_in_eos = wrapped[-1:] != plain[-1:] and wrapped[-1] in eos_ids
        return TextConfig(
            vocabulary=vocabulary,
            chat_template=template,
            saved_template=saved_template,
            turns=turns,
            control_ids=self._control_ids(vocabulary, template_text, turns, eos_ids | framing_ids),
            eos_ids=eos_ids,
            appends_eos=ends_in_eos and not self._model_config.is_encoder_decoder,
            generation_config=generation_config,
            defaults=defaults_of(generation_config, self._model_config),
            decoder_start=self._decoder_start(generation_config),
            images=self._image_processor(artifact, vocabulary, parent),
            hears_speech=hears_speech(self._model_config),
        )

    def _decoder_start(self, generation_config: Mapping[str, Any]) -> int | None:
        if not self._model_config.is_encoder_decoder:
            return None
        start: int | None = generation_config.get("decoder_start_token_id")
        return generation_config.get("bos_token_id") if start is None else start

    def _image_processor(
        self, artifact: Artifact, vocabulary: Vocabulary, parent: TextConfig | None
    ) -> ImageProcessor | None:
        """An adapter may have been trained on images of another size than its base's."""
        of_base = parent.images if parent else None
        if self._has_towers:
            for folder in artifact.config_folders:
                if any((folder / name).is_file() for name in PROCESSOR_FILES):
                    return ImageProcessor(folder, self._model_config, vocabulary.tokenizer, of_base)
        return of_base

    def _saved_template(
        self, artifact: Artifact, vocabulary: Vocabulary, parent: TextConfig | None
    ) -> ChatTemplate | None:
        tokenizer = vocabulary.tokenizer
        saved = text_files.saved_chat_template(artifact.folder)
        named = tokenizer.chat_template
        if isinstance(named, dict) and named.get("default") == saved:
            saved = None  # the tokenizer has read the same file, and the others beside it
        source = saved or named
        for_images = text_files.processors_chat_template(artifact.folder)
        if not source and parent and parent.saved_template:
            inherited = parent.saved_template
            source = {"default": inherited.default, "tool_use": inherited.for_tools}
            for_images = inherited.for_images
        return ChatTemplate(source, tokenizer, for_images) if source else None

    def _control_ids(
        self,
        vocabulary: Vocabulary,
        template: str,
        turns: TurnFormat,
        known_ids: frozenset[int],
    ) -> dict[str, int]:
        """Added tokens that nothing here mentions are the task's own, such as labels."""
        tokenizer = vocabulary.tokenizer
        roles = [getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk")]
        mentions = "\n".join([template, self._settings.prompt_template or "", *turns.marks])
        # Phi's template builds its marks from the role's name, and so never spells them.
        if re.search(r"""<\|['"]\s*[+~]|<\|\{\{""", template):
            mentions += "<|system|><|user|><|assistant|><|tool|>"
        return {
            text: token_id
            for text, token_id in vocabulary.added_ids.items()
            if token_id in known_ids or text in roles or (text in mentions and _is_markup(text))
        }

    def _vocabulary(self, folder: Path) -> Vocabulary:
        patterns = (*TOKENIZER_FILES, f"{NAMED_TEMPLATES}/*")
        files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
        key = combined_digest(digests_of({file.name: file for file in files}))
        vocabulary = self._vocabularies.get(key)
        if vocabulary is None:
            tokenizer = text_files.load_tokenizer(
                folder, self._model_config, self._settings.trust_remote_code
            )
            vocabulary = self._vocabularies[key] = Vocabulary(tokenizer)
        return vocabulary


def _is_markup(text: str) -> bool:
    """Vocabularies also add plain words and runs of spaces, which any template may contain."""
    return not re.fullmatch(r"[\w\s]*", text)
