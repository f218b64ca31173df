"""Turn a request into a row that an engine can run, or say why it cannot be."""

from collections.abc import Collection
from dataclasses import replace

from serve_app.adapters.heads.kinds import Head
from serve_app.engine.tasks.row import Row
from serve_app.errors import RequestError
from serve_app.events import Start
from serve_app.messages import Chat, Options, RowSpec
from serve_app.runtime.documents import Documents
from serve_app.runtime.generating import Generation
from serve_app.runtime.head_rows import KINDS, HeadRows, head_for
from serve_app.runtime.image_rows import ImageRows
from serve_app.runtime.loaded import LoadedAdapter, new_row
from serve_app.runtime.parts import Parts
from serve_app.runtime.served_model import ServedModel
from serve_app.runtime.sharing import Scopes
from serve_app.runtime.task_options import refuse_other_tasks_options
from serve_app.runtime.transcription import Ear, Transcription
from serve_app.settings import Settings
from serve_app.text.config import TextConfig
from serve_app.text.images import ProcessedImages
from serve_app.text.prompts import EncodedPrompt, Length, PromptEncoder
from serve_app.text.translation import Translation, translation
from serve_app.text.truncation import too_long


class RowFactory:
    def __init__(self, settings: Settings, model: ServedModel, scopes: Scopes) -> None:
        self.prompts = PromptEncoder(settings)
        self._scopes = scopes
        self._settings = settings
        self._t5_tasks = getattr(model.base.model.config, "task_specific_params", None) or {}
        self._generation = Generation(settings, str(model.base.model.device))
        self._default_task = model.default.task
        self._head_rows = HeadRows(settings, model.default.task)
        self._documents = Documents(settings, self._head_rows)
        self._ear = None
        if model.default.text_config.hears_speech:
            self._ear = Ear(model.base.artifact.folder, model.base.model.config)
        self._image_rows = ImageRows(model.base, bool(settings.prefix_cache))

    def make(self, spec: RowSpec, loaded: LoadedAdapter) -> Row | Parts:
        limits = self._settings.limits
        head = head_for(spec, loaded, self._default_task, limits.rows_at_once)
        task = head.task if head else loaded.task
        refuse_other_tasks_options(spec.options, task, KINDS[task][0])
        if self._ear:
            self._check_options(spec.options, loaded)
            return Transcription(spec, loaded, self._ear, self._generation, limits)
        windows = head and self._documents.windows(spec, loaded, head)
        if windows:
            for row in windows.rows:
                self._check_prompt(row.prompt, loaded, 0, None)
            self._check_options(spec.options, loaded)
            return windows
        if head:
            row, images = self._head_row(spec, loaded, head)
            prompts = self._head_rows.prompts
        else:
            row, images = self._generating_row(spec, loaded)
            prompts = self.prompts
        opening = []
        if self._scopes.is_scoped:
            opening = prompts.opening(spec.prompt, loaded.text_config)
        row.sharing = self._scopes.sharing(spec, row.prompt, opening)
        if images:
            row.images = self._image_rows.read(row, loaded, images)
        return row

    def _head_row(
        self, spec: RowSpec, loaded: LoadedAdapter, head: Head
    ) -> tuple[Row, ProcessedImages | None]:
        made = self._head_rows.make(spec, loaded, head)
        self._check_prompt(made.ids, loaded, 0, made.images)
        self._check_options(spec.options, loaded)
        start = Start(loaded.name, made.counted_tokens, None, version=loaded.version)
        row = new_row(spec, loaded, made.ids, made.task, start)
        row.token_types = made.token_types
        if loaded.text_config.decoder_start is not None:  # BART's classifier decodes its own input
            row.opening = [loaded.text_config.decoder_start, *made.ids[:-1]]
        return row, made.images

    def _generating_row(
        self, spec: RowSpec, loaded: LoadedAdapter
    ) -> tuple[Row, ProcessedImages | None]:
        text_config = loaded.text_config
        if isinstance(spec.prompt, Chat) and spec.prompt.tools and not text_config.turns.tools:
            raise RequestError(
                "tools: the way this model writes tool calls is not known. Its tokenizer has no "
                "response_template, and its chat template writes no calls that can be read back. "
                "If it writes them as Hermes, Qwen, Llama 3 or Mistral do, set `tool_format`.",
                field="tools",
            )
        languages = self._languages(spec, text_config)
        prompt = self._encode(spec, loaded, languages)
        is_decoder = text_config.decoder_start is None
        self._check_prompt(prompt.ids, loaded, int(is_decoder), prompt.images)
        self._check_options(spec.options, loaded)
        opening = [] if text_config.decoder_start is None else [text_config.decoder_start]
        history = opening or prompt.ids
        options = self._generation.options(spec, loaded, len(history))
        if languages.first_token is not None:
            options = replace(options, forced_bos_token_id=languages.first_token)
        has_details = options.prompt_details or options.score_from
        tokens = prompt.ids if has_details else ()
        start = Start(
            model=loaded.name,
            prompt_tokens=len(prompt.ids),
            seed=options.seed if options.do_sample else None,
            echo=prompt.text if options.return_full_text and is_decoder else "",
            prompt_details=[text_config.vocabulary.token(i) for i in tokens],
            version=loaded.version,
            prompt_ids=prompt.ids if options.return_token_ids else (),
            is_encoder_decoder=not is_decoder,
        )
        task = self._generation.task(spec, loaded, prompt, options, history)
        row = new_row(spec, loaded, prompt.ids, task, start)
        row.opening = opening
        return row, prompt.images

    def _languages(self, spec: RowSpec, config: TextConfig) -> Translation:
        options = spec.options
        if not (options.src_lang or options.tgt_lang):
            return Translation()
        found = translation(options.src_lang, options.tgt_lang, config, self._t5_tasks)
        is_bare_text = isinstance(spec.prompt, str) and options.add_special_tokens is not False
        if not is_bare_text or (found.prefix and self._settings.prompt_template):
            message = "tgt_lang: it needs a plain text, with no prompt template around it."
            raise RequestError(message, field="tgt_lang")
        return found

    def _encode(
        self, spec: RowSpec, loaded: LoadedAdapter, languages: Translation
    ) -> EncodedPrompt:
        config = loaded.text_config
        given = spec.prompt
        if isinstance(given, str):
            given = languages.prefix + given.removeprefix(languages.prefix)
        length = _length(spec, loaded)
        with_special = spec.options.add_special_tokens is not False
        prompt = self.prompts.encode(given, config, length, with_special)
        return replace(prompt, ids=languages.marked(prompt.ids, config))

    def _check_prompt(
        self,
        ids: list[int],
        loaded: LoadedAdapter,
        answer_tokens: int,
        images: ProcessedImages | None,
    ) -> None:
        if not ids:
            raise RequestError("The prompt is empty once it is tokenized.", field="inputs")
        if len(ids) + answer_tokens > loaded.context_length:
            raise too_long(len(ids), loaded.context_length - answer_tokens)
        looked_up = set(ids)
        if images:
            looked_up -= {self._image_rows.token_id}
        largest = max(looked_up, default=0)
        if largest >= loaded.adapter.vocabulary_size:
            raise RequestError(
                f"The prompt holds the token id {largest}, and the model has embeddings only for "
                f"ids below {loaded.adapter.vocabulary_size}.",
                field="inputs",
            )

    def _check_options(self, options: Options, loaded: LoadedAdapter) -> None:
        size = loaded.adapter.vocabulary_size
        for name, ids in _token_ids_in(options).items():
            largest = max(ids, default=0)
            if largest >= size:
                raise RequestError(
                    f"{name}: {largest} is not a token id; they end at {size - 1}.",
                    field=name,
                )
        is_decoder = loaded.text_config.decoder_start is None
        if options.score_from and not options.prompt_details and not is_decoder:
            raise RequestError("An encoder-decoder model cannot score its prompt.", field="echo")
        tasks = loaded.task_count
        if options.task_id is None and tasks > 1:
            raise RequestError(
                f"task_id: this adapter has {tasks} tasks; choose one.", field="task_id"
            )
        if options.task_id is not None and options.task_id >= tasks:
            raise RequestError(f"task_id: this adapter's end at {tasks - 1}.", field="task_id")


def _token_ids_in(options: Options) -> dict[str, Collection[int]]:
    return {
        "logit_bias": options.logit_bias or (),
        "stop_token_ids": options.stop_token_ids or (),
        "suppress_tokens": options.suppress_tokens or (),
        "eos_token_id": options.eos_token_id or (),
        "bad_words_ids": [token for word in options.bad_words_ids or () for token in word],
        "forced_bos_token_id": [options.forced_bos_token_id or 0],
        "forced_eos_token_id": [options.forced_eos_token_id or 0],
    }


def _length(spec: RowSpec, loaded: LoadedAdapter) -> Length:
    """How the prompt of a row that generates is cut."""
    options = spec.options
    tokenizer = loaded.text_config.vocabulary.tokenizer
    is_decoder = loaded.text_config.decoder_start is None
    context = loaded.context_length
    if isinstance(spec.prompt, Chat) and options.keep_end is False:
        message = "truncation_direction: a chat can only lose its start."
        raise RequestError(message, field="truncation_direction")
    limits = [options.truncate]
    if options.truncation not in (None, "do_not_truncate"):
        if is_decoder:
            limits.append(context - min(options.max_new_tokens or 1, context // 2))
        else:
            limits.append(min(context, tokenizer.model_max_length))
    limit = min(filter(None, limits), default=None)
    keeps_end = options.keep_end
    if keeps_end is None and limit and not (is_decoder and options.truncate):
        keeps_end = tokenizer.truncation_side == "left"  # so T5 keeps its task's prefix
    return Length(context, limit, keeps_end=keeps_end)
