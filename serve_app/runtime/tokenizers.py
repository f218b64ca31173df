"""Use any adapter's tokenizer, without running the model or loading the adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from serve_app.errors import Fault, LoadError, RequestError, without_paths
from serve_app.files.locate import Artifact
from serve_app.files.sources import read_json
from serve_app.files.versions import deciding_files, side_digests_of
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.info import Tokenized, TokenizerInfo
from serve_app.messages import ANYONE, Access, Prompt, RowSpec
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.view import View
from serve_app.runtime.hooks import Hooks
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.text.config import TextConfig
from serve_app.text.encoding import encode_text
from serve_app.text.prompts import PromptEncoder


@dataclass(frozen=True)
class _TextSide:
    config: TextConfig
    context_length: int
    vocabulary_size: int


class Tokenizers:
    def __init__(
        self, catalog: Catalog, model: ServedModel, prompts: PromptEncoder, hooks: Hooks
    ) -> None:
        self._hooks = hooks
        self._catalog = catalog
        self._model = model
        self._prompts = prompts

    def encode(self, prompt: Prompt, adapter: str | None) -> list[int]:
        """Text is encoded as it is given, without the prompt template."""
        config = self._text_side(adapter).config
        if isinstance(prompt, str):
            return encode_text(prompt, config)
        return self._prompts.encode(prompt, config).ids

    def tokenize(self, spec: RowSpec, add_special_tokens: bool = True) -> Tokenized:
        spec = self._hooks.before(spec)
        side = self._text_side(spec.adapter, spec.caller.access)
        vocabulary = side.config.vocabulary
        spans = []
        if isinstance(spec.prompt, str):
            ids = encode_text(spec.prompt, side.config, add_special_tokens)
            encoded = vocabulary.tokenizer(
                spec.prompt,
                add_special_tokens=add_special_tokens,
                return_offsets_mapping=True,
                verbose=False,
            )
            spans = encoded.get("offset_mapping", [])
            if add_special_tokens and side.config.appends_eos:
                spans = spans[:-1]
            spans = spans[-len(ids) :]
        else:
            ids = self._prompts.encode(spec.prompt, side.config).ids
        tokens = [vocabulary.token(i) for i in ids]
        return Tokenized(tokens, spans or [(0, 0)] * len(ids), side.context_length)

    def detokenize(self, ids: Sequence[int], adapter: str | None, access: Access = ANYONE) -> str:
        side = self._text_side(adapter, access)
        largest = max(ids, default=0)
        if largest >= side.vocabulary_size:
            raise RequestError(f"tokens: {largest} is not a token id.", field="tokens")
        vocabulary = side.config.vocabulary
        return vocabulary.decode(ids, keep=vocabulary.special_ids)

    def without_reasoning(self, answer: str, adapter: str | None) -> str:
        tags = self._text_side(adapter).config.turns.reasoning_tags()
        return answer.rpartition(tags[1].strip())[2] if tags else answer

    def info(self, adapter: str | None, access: Access = ANYONE) -> TokenizerInfo:
        config = self._text_side(adapter, access).config
        tokenizer = config.vocabulary.tokenizer
        template = config.chat_template.default if config.chat_template else None
        return TokenizerInfo(
            tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, template
        )

    def _text_side(self, name: str | None, access: Access = ANYONE) -> _TextSide:
        with View(self._catalog, access).asking_for(name):
            return self._find(name)

    def _find(self, name: str | None) -> _TextSide:
        found = self._catalog.find(self._catalog.names.side(name, ""))
        if isinstance(found, LoadedAdapter):
            return _TextSide(found.text_config, found.context_length, found.adapter.vocabulary_size)
        try:
            return self._read(found)
        except (LoadError, OSError) as error:
            message = f"The adapter {name!r} cannot be read. {without_paths(str(error))}"
            raise RequestError(message, Fault.GENERATION, "model") from None

    def _read(self, artifact: Artifact) -> _TextSide:
        config = self._model.text_configs.of_adapter(
            artifact, side_digests_of(artifact, deciding_files(artifact))
        )
        saved = read_json(artifact.folder / CONFIG_FILE["adapter"])
        if saved.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"):
            config = replace(config, appends_eos=False)
        bare = self._model.bare
        context_length = bare.context_length - int(saved.get("num_virtual_tokens") or 0)
        size = max(bare.adapter.vocabulary_size, len(config.vocabulary.tokenizer))
        return _TextSide(config, context_length, size)
