"""Turn a request into a row that an engine can run, or say why it cannot be."""

import secrets
from dataclasses import replace

from serve_app.adapters.heads.kinds import Head
from serve_app.engine.tasks.detokenize import Detokenizer, SpaceCleaner, StopScanner
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import Row, Task
from serve_app.engine.tasks.sampling import GREEDY_BELOW, Sampler
from serve_app.engine.tasks.score import PromptScores
from serve_app.errors import RequestError
from serve_app.messages import Chat, Grammar, Options, RowSpec, Start, Tools
from serve_app.runtime.head_rows import KINDS, HeadRows, head_for
from serve_app.runtime.image_rows import ImageRows
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.runtime.sharing import Scopes
from serve_app.runtime.task_options import refuse_other_tasks_options
from serve_app.settings import Settings
from serve_app.text.config import TextConfig
from serve_app.text.generation_config import token_rules
from serve_app.text.grammar import GrammarConstraint
from serve_app.text.images import ProcessedImages
from serve_app.text.prompts import EncodedPrompt, Length, PromptEncoder
from serve_app.text.schemas import Validated, strictest
from serve_app.text.translation import Translation, translation
from serve_app.text.truncation import too_long
from serve_app.text.turns.budget import ThinkingBudget
from serve_app.text.turns.grammar import turn_grammar
from serve_app.text.turns.parser import ChatTurnParser

_LAST_RESORT = Options(max_new_tokens=128, do_sample=False, top_k=50)


class RowFactory:
    def __init__(self, settings: Settings, model: ServedModel, scopes: Scopes) -> None:
        self.prompts = PromptEncoder(settings)
        self._defaults = Options.pick(
            settings.generation.model_dump() | {"logprobs_mode": settings.logprobs_mode}
        )
        self._scopes = scopes
        self._settings = settings
        self._t5_tasks = getattr(model.base.model.config, "task_specific_params", None) or {}
        self._device = str(model.base.model.device)
        self._default_task = model.default.task
        self._head_rows = HeadRows(settings, model.default.task)
        self._image_rows = ImageRows(model.base, bool(settings.prefix_cache))

    def make(self, spec: RowSpec, loaded: LoadedAdapter) -> Row:
        head = head_for(spec, loaded, self._default_task, self._settings.limits.rows_at_once)
        task = head.task if head else "generate"
        refuse_other_tasks_options(spec.options, task, KINDS[task][0])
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
        row = _row(spec, loaded, made.ids, made.task, start)
        row.token_types = made.token_types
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
        options = self._resolve(spec, loaded, len(prompt.ids))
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
        task = self._task(spec, loaded, prompt, options, languages.first_token)
        return _row(spec, loaded, prompt.ids, task, start), prompt.images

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

    def _task(
        self,
        spec: RowSpec,
        loaded: LoadedAdapter,
        prompt: EncodedPrompt,
        options: Options,
        first_token: int | None,
    ) -> Generate:
        text_config = loaded.text_config
        vocabulary = text_config.vocabulary
        size = loaded.adapter.vocabulary_size
        parser = None
        tools = None
        stops = options.stop or ()
        keep_stop_text = bool(options.keep_stop_text)
        chat = spec.prompt
        turns = text_config.turns
        if (
            isinstance(chat, Chat)
            and chat.is_parsed
            and (chat.tools or turns.reasoning or turns.header)
        ):
            tools = chat.tools
            parser = ChatTurnParser(turns, tools, prompt.text, stops, keep_stop_text)
            stops = parser.raw_stops
        eos_ids = frozenset(i for i in text_config.eos_ids if i < size)

        def constrain(grammar: Grammar | None, tools: Tools | None) -> GrammarConstraint | None:
            control_ids = text_config.control_ids
            if parser:
                grammar = turn_grammar(
                    turns, tools, grammar, control_ids, prompt.text, parser.is_thinking
                )
            barred = frozenset(control_ids.values())
            if grammar is None:
                return None
            return GrammarConstraint(grammar, vocabulary, size, eos_ids, barred)

        constraint, is_exact = strictest(constrain, options.grammar, tools)
        checker = parser if is_exact else Validated(parser, options.grammar, tools)
        if options.ignore_eos and not constraint:
            eos_ids = frozenset()
        eos_ids |= frozenset(options.stop_token_ids or ())

        start = text_config.decoder_start
        history = prompt.ids if start is None else [start]
        generation_config = text_config.generation_config
        if first_token is not None:
            generation_config = generation_config | {"forced_bos_token_id": first_token}
        rules = token_rules(generation_config, len(history), options, eos_ids, self._device)
        tags = turns.reasoning_tags()
        budget = options.thinking_token_budget
        if parser and tags and budget is not None and budget < (options.max_new_tokens or 0) - 1:
            closing = vocabulary.tokenizer.encode(tags[1], add_special_tokens=False)
            rules.append(ThinkingBudget(parser, len(history) + budget, closing))
        cleans = vocabulary.cleans_spaces(options.clean_up_tokenization_spaces) and not constraint
        shown = _special_ids_to_show(options, text_config, parser, has_grammar=bool(constraint))
        return Generate(
            options=options,
            sampler=Sampler(options, history, size, eos_ids, rules, constraint),
            scores=PromptScores(prompt.ids, options, vocabulary),
            eos_ids=eos_ids,
            vocabulary=vocabulary,
            # Text keeps the space between prompt and answer. A chat's new turn has none.
            detokenizer=Detokenizer(vocabulary, () if prompt.is_chat else history, shown),
            stops=StopScanner(stops, keep_stop_text),
            spaces=SpaceCleaner(vocabulary) if cleans else None,
            parser=checker,
        )

    def _resolve(self, spec: RowSpec, loaded: LoadedAdapter, prompt_tokens: int) -> Options:
        """Key by key: the request, the deployment, the model, the dialect, transformers."""
        is_decoder = loaded.text_config.decoder_start is None
        taken = prompt_tokens if is_decoder else 1
        options = loaded.text_config.defaults.over(spec.fallback.over(_LAST_RESORT))
        for layer in (self._defaults, spec.options):
            options = _with_implications(layer, taken).over(options)
        room = options.max_new_tokens or 0
        if room < 1:
            raise RequestError(
                f"max_length: the prompt has {taken} tokens, so {options.max_length} leaves none "
                "for the answer. Raise it, or set `max_new_tokens`.",
                field="max_length",
            )
        return replace(
            options,
            score_from=options.score_from if is_decoder else None,
            max_new_tokens=min(room, loaded.context_length - taken),
            do_sample=options.do_sample and not _is_cold(options),
            seed=secrets.randbits(53) if options.seed is None else options.seed % 2**64,
        )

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
        for name in ("logit_bias", "stop_token_ids"):
            largest = max(getattr(options, name) or [0])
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


def _row(spec: RowSpec, loaded: LoadedAdapter, prompt: list[int], task: Task, start: Start) -> Row:
    task_id = spec.options.task_id or 0
    return Row(
        id=spec.id,
        adapter=loaded.admission.variants[task_id],
        prompt=prompt,
        task=task,
        start=start,
        request_id=spec.request_id or spec.id,
        peft_task_id=task_id,
        decoder_start=loaded.text_config.decoder_start,
    )


def _special_ids_to_show(
    options: Options, config: TextConfig, parser: ChatTurnParser | None, has_grammar: bool
) -> frozenset[int]:
    """Stop strings and the parser work on text, so the tokens that they look for must be in it."""
    vocabulary = config.vocabulary
    if options.skip_special_tokens is False:
        return vocabulary.special_ids
    wanted = "\0".join([*(options.stop or ()), parser.marks if parser else ""])
    shown = frozenset(i for text, i in vocabulary.added_ids.items() if text in wanted)
    if options.skip_special_tokens and not has_grammar:  # a grammar counts them as text
        return shown
    return shown | vocabulary.special_ids.difference(config.control_ids.values())


def _is_cold(options: Options) -> bool:
    return options.temperature is not None and options.temperature < GREEDY_BELOW


def _with_implications(layer: Options, taken: int) -> Options:
    """Spell out what one layer implies, before a lower layer can contradict it."""
    sampling = (layer.temperature, layer.top_k, layer.top_p, layer.typical_p, layer.min_p)
    if layer.do_sample is None and any(value is not None for value in sampling):
        layer = replace(layer, do_sample=True)
    if layer.max_new_tokens is None and layer.max_length is not None:
        layer = replace(layer, max_new_tokens=layer.max_length - taken)
    return layer
