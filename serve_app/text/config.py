"""Everything about a model or adapter besides its weights: tokenizer, templates and defaults."""

import hashlib
import logging
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.errors import LoadError
from serve_app.files.locate import Artifact, locate_tokenizer
from serve_app.files.sources import optional_json
from serve_app.files.versions import TOKENIZER_FILES
from serve_app.messages import Options
from serve_app.preflight import read_chat_template
from serve_app.settings import Generation, Settings
from serve_app.text import files as text_files
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.turns.formats import TurnFormat, turn_format

logger = logging.getLogger(__name__)

_NOT_APPLIED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "penalty_alpha": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_no_repeat_ngram_size": 0,
    "top_h": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass(frozen=True, eq=False)
class TextConfig:
    vocabulary: Vocabulary
    chat_template: ChatTemplate | None
    turns: TurnFormat
    control_ids: Mapping[str, int]
    """The added tokens that give a prompt or a turn its structure, by their text."""
    eos_ids: frozenset[int]
    appends_eos: bool
    """Whether the tokenizer ends a text with an EOS that no prompt had in training."""
    generation_config: dict[str, Any]
    defaults: Options


class TextConfigs:
    """Builds each adapter's TextConfig on the base's. Identical tokenizers are loaded once."""

    def __init__(
        self, settings: Settings, model: PreTrainedModel, base: Artifact, spare: Path | None
    ) -> None:
        """`spare` is the tokenizer to use if the base comes without one."""
        self._settings = settings
        self._model_config: PreTrainedConfig = model.config
        self._loaded = weakref.WeakValueDictionary[bytes, Vocabulary]()
        self._chosen = locate_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self._chat_template = read_chat_template(settings.chat_template)
        folder = self._chosen or base.tokenizer_folder or spare
        if folder is None:
            raise LoadError(
                f"{base.folder} holds no tokenizer. Set `tokenizer` to the folder or hub id of "
                "the one that it was trained with."
            )
        self.base = self._text_config(
            base, self._vocabulary(folder), model.generation_config.to_dict()
        )

    def of_adapter(self, adapter: Artifact) -> TextConfig:
        folder = None if self._chosen else adapter.tokenizer_folder
        vocabulary = self._vocabulary(folder) if folder else self.base.vocabulary
        saved = optional_json(adapter.folder / "generation_config.json")
        return self._text_config(
            adapter, vocabulary, self.base.generation_config | saved, self.base
        )

    def _text_config(
        self,
        artifact: Artifact,
        vocabulary: Vocabulary,
        generation_config: dict[str, Any],
        parent: TextConfig | None = None,
    ) -> TextConfig:
        tokenizer = vocabulary.tokenizer
        saved, named = text_files.saved_chat_template(artifact.folder), tokenizer.chat_template
        if isinstance(named, dict) and named.get("default") == saved:
            saved = None  # the tokenizer has read the same file, and the others beside it
        source = self._chat_template or saved or named
        template = parent.chat_template if parent else None
        if source:
            template = ChatTemplate(source, tokenizer)
        elif template:
            template = ChatTemplate(
                {"default": template.default, "tool_use": template.for_tools}, tokenizer
            )
        template_text = template.default + template.for_tools if template else ""
        turns = turn_format(
            getattr(tokenizer, "response_template", None),
            template_text,
            vocabulary.added_ids,
            self._settings.tool_format,
            self._settings.reasoning_tags,
        )
        eos_ids = frozenset().union(
            text_files.saved_eos_ids(artifact.folder, tokenizer),
            text_files.as_id_set(generation_config.get("eos_token_id")),
            text_files.as_id_set(tokenizer.eos_token_id),
            parent.eos_ids if parent else (),
        )
        plain, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        ends_in_eos = wrapped[-1:] != plain[-1:] and wrapped[-1] in eos_ids
        return TextConfig(
            vocabulary,
            template,
            turns,
            self._control_ids(vocabulary, template_text, turns, eos_ids),
            eos_ids,
            ends_in_eos and not self._model_config.is_encoder_decoder,
            generation_config,
            _defaults(generation_config, artifact.name),
        )

    def _control_ids(
        self,
        vocabulary: Vocabulary,
        template: str,
        turns: TurnFormat,
        eos_ids: frozenset[int],
    ) -> dict[str, int]:
        """Added tokens that nothing here mentions are the task's own, such as labels."""
        tokenizer = vocabulary.tokenizer
        roles = [getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk")]
        marks = [*(turns.reasoning_tags() or ()), *(turns.tools.marks if turns.tools else ())]
        mentions = "\n".join([template, self._settings.prompt_template or "", *marks])
        # Phi's template builds its marks from the role's name, and so never spells them.
        if re.search(r"""<\|['"]\s*[+~]|<\|\{\{""", template):
            mentions += "<|system|><|user|><|assistant|><|tool|>"
        return {
            text: token_id
            for text, token_id in vocabulary.added_ids.items()
            if token_id in eos_ids or text in roles or (text in mentions and _is_markup(text))
        }

    def _vocabulary(self, folder: Path) -> Vocabulary:
        files = sorted({f for p in TOKENIZER_FILES for f in folder.glob(p) if f.is_file()})
        key = hashlib.sha256(b"".join(f.name.encode() + f.read_bytes() for f in files)).digest()
        if (vocabulary := self._loaded.get(key)) is None:
            tokenizer = text_files.load_tokenizer(
                folder, self._model_config, self._settings.trust_remote_code
            )
            vocabulary = self._loaded[key] = Vocabulary(tokenizer)
        return vocabulary


def _is_markup(text: str) -> bool:
    """Vocabularies also add plain words and runs of spaces, which any template may contain."""
    return not re.fullmatch(r"[\w\s]*", text)


def _defaults(generation_config: dict[str, Any], name: str) -> Options:
    for key, neutral in _NOT_APPLIED.items():
        if generation_config.get(key) not in (None, neutral):
            logger.warning("The generation config of %r sets %s, which is not applied.", name, key)
    values = {**generation_config, "stop": generation_config.get("stop_strings")}
    passed_over = (
        "max_length",
        "seed",
        "return_full_text",
    )  # a saved max_length is rarely a choice
    usable = {}
    for key in Generation.model_fields.keys() - passed_over:
        try:
            usable[key] = getattr(Generation.model_validate({key: values.get(key)}), key)
        except ValidationError:
            logger.warning("The generation config of %r has an unusable %s.", name, key)
    return Options.pick(usable)
