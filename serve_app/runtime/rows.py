"""Turn a request into a row that an engine can run, or say why it cannot be."""

import secrets
from dataclasses import replace
from typing import Any

import transformers as hf

from serve_app.adapters.heads.kinds import Head
from serve_app.engine.tasks.detokenize import Detokenizer, StopScanner
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import PoolingTask, Row
from serve_app.engine.tasks.sampling import GREEDY_BELOW, Sampler
from serve_app.engine.tasks.score import PromptScores
from serve_app.errors import RequestError
from serve_app.messages import Chat, Grammar, Options, RowSpec, Start, Tools
from serve_app.runtime.head_rows import HeadRows, head_for
from serve_app.runtime.image_rows import ImageRows
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.runtime.sharing import Scopes
from serve_app.settings import Settings
from serve_app.text.config import TextConfig
from serve_app.text.grammar import GrammarConstraint
from serve_app.text.images import ProcessedImages
from serve_app.text.prompts import EncodedPrompt, Length, PromptEncoder
from serve_app.text.schemas import Validated, strictest
from serve_app.text.truncation import too_long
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
        self._decoder_start = model.decoder_start
        self._device = str(model.base.model.device)
        self._default_task = model.default.task
        self._head_rows = HeadRows(settings, model.default.task)
        self._image_rows = ImageRows(model.base, bool(settings.prefix_cache))

    def make(self, spec: RowSpec, loaded: LoadedAdapter) -> Row:
        head = head_for(spec, loaded, self._default_task)
        if head:
            row, images = self._head_row(spec, loaded, head)
            prompts = self._head_rows.prompts
        else:
            row, images = self._generating_row(spec, loaded)
            prompts = self.prompts
        opening = prompts.opening(spec.prompt, loaded.text_config) if self._scopes.is_scoped else []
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
        prompt = self.prompts.encode(
            spec.prompt,
            text_config,
            Length(loaded.context_length, spec.options.truncate),
            add_special_tokens=spec.options.add_special_tokens is not False,
        )
        is_decoder = self._decoder_start is None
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
        )
        task = self._task(spec, loaded, prompt, options)
        return _row(spec, loaded, prompt.ids, task, start), prompt.images

    def _task(
        self, spec: RowSpec, loaded: LoadedAdapter, prompt: EncodedPrompt, options: Options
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
        if isinstance(chat, Chat) and chat.is_parsed and (chat.tools or turns.reasoning):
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

        history = prompt.ids if self._decoder_start is None else [self._decoder_start]
        rules = _model_rules(
            text_config.generation_config, len(history), options, eos_ids, self._device
        )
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
            parser=checker,
        )

    def _resolve(self, spec: RowSpec, loaded: LoadedAdapter, prompt_tokens: int) -> Options:
        """Key by key: the request, the deployment, the model, the dialect, transformers."""
        is_decoder = self._decoder_start is None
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
            raise too_long(len(ids), loaded.context_length)
        largest = max(set(ids) - {self._image_rows.token_id}, default=0) if images else max(ids)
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
        if options.score_from and not options.prompt_details and self._decoder_start is not None:
            raise RequestError("An encoder-decoder model cannot score its prompt.", field="echo")
        tasks = loaded.task_count
        if options.task_id is None and tasks > 1:
            raise RequestError(
                f"task_id: this adapter has {tasks} tasks; choose one.", field="task_id"
            )
        if options.task_id is not None and options.task_id >= tasks:
            raise RequestError(f"task_id: this adapter's end at {tasks - 1}.", field="task_id")


def _row(
    spec: RowSpec,
    loaded: LoadedAdapter,
    prompt: list[int],
    task: Generate | PoolingTask,
    start: Start,
) -> Row:
    task_id = spec.options.task_id or 0
    return Row(
        id=spec.id,
        adapter=loaded.admission.variants[task_id],
        prompt=prompt,
        task=task,
        start=start,
        request_id=spec.request_id or spec.id,
        peft_task_id=task_id,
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


def _model_rules(
    config: dict[str, Any], history: int, options: Options, eos_ids: frozenset[int], device: str
) -> list[hf.LogitsProcessor]:
    """The processors that a model's generation config asks for, and requests cannot."""
    rules: list[hf.LogitsProcessor] = []
    eos = sorted(eos_ids)
    first = config.get("forced_bos_token_id")
    last = config.get("forced_eos_token_id")
    if config.get("bad_words_ids"):
        rules.append(hf.NoBadWordsLogitsProcessor(config["bad_words_ids"], eos or None))
    if config.get("min_length") and eos and options.min_new_tokens is None:
        rules.append(hf.MinLengthLogitsProcessor(config["min_length"], eos, device))
    if first is not None:
        rules.append(hf.ForcedBOSTokenLogitsProcessor(first))
    if last is not None:
        end = history + (options.max_new_tokens or 1)
        rules.append(hf.ForcedEOSTokenLogitsProcessor(end, last, device))
    if config.get("suppress_tokens"):
        rules.append(hf.SuppressTokensLogitsProcessor(config["suppress_tokens"], device))
    if config.get("begin_suppress_tokens"):
        begin = history + (history == 1 and first is not None)
        ids = config["begin_suppress_tokens"]
        rules.append(hf.SuppressTokensAtBeginLogitsProcessor(ids, begin, device))
    return rules
