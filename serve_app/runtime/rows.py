"""Turn a request into a row that an engine can run, or say why it cannot be."""

import secrets
from dataclasses import replace
from typing import Any

import transformers as hf

from serve_app.adapters.adapter import Classifier
from serve_app.engine.tasks.detokenize import Detokenizer, StopScanner, Vocabulary
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import GREEDY_BELOW, Sampler
from serve_app.errors import RequestError
from serve_app.messages import Chat, Options, Request, Start
from serve_app.runtime.loaders import LoadedAdapter
from serve_app.settings import Settings
from serve_app.text.grammar import GrammarConstraint
from serve_app.text.prompts import PromptEncoder
from serve_app.text.turns.grammar import turn_grammar
from serve_app.text.turns.parser import ChatTurnParser

_LAST_RESORT = Options(max_new_tokens=128, do_sample=False, top_k=50)


class RowFactory:
    def __init__(self, settings: Settings, model_classifies: bool) -> None:
        self.prompts = PromptEncoder(settings)
        self._defaults = Options.pick(settings.generation.model_dump())
        self._model_classifies = model_classifies
        # Unless `model` classifies, the templates were written for the adapters that generate.
        bare = {"prompt_template": None, "text_as_chat": False, "system_prompt": None}
        own = settings if model_classifies else settings.model_copy(update=bare)
        self._classifier_prompts = PromptEncoder(own, expects_answer=False)

    def make(self, request: Request, loaded: LoadedAdapter) -> Row:
        if classifier := loaded.adapter.classifier:
            return self._classifying_row(request, loaded, classifier)
        return self._generating_row(request, loaded)

    def _classifying_row(self, request: Request, loaded: LoadedAdapter, head: Classifier) -> Row:
        if request.task == "generate" or (request.task == "either" and not self._model_classifies):
            raise RequestError(
                "This adapter is a classifier, and cannot generate text. "
                f"Use POST /classify for {loaded.name!r}.",
                field="model",
            )
        prompt, options, text_config = request.prompt, request.options, loaded.text_config
        if isinstance(prompt, Chat) and request.task == "either":  # to be judged, not continued
            prompt = replace(prompt, add_generation_prompt=False, continue_final_message=False)
        longest = min(options.max_length or loaded.context_length, loaded.context_length)
        ids = self._classifier_prompts.encode(
            prompt,
            text_config,
            options.truncate,
            options.add_special_tokens is not False,
            longest if options.fit_prompt else None,
        ).ids
        _check_prompt(ids, loaded, answer_tokens=0)
        _check_options(options, loaded)
        adapter, length = loaded.adapter.for_task(options.task_id), len(ids)
        while length > 1 and ids[length - 1] == head.pad_id:
            length -= 1
        vocabulary = text_config.vocabulary
        return Row(
            request.id,
            adapter,
            ids[:length],
            Options(task_id=options.task_id),
            Start(loaded.name, len(ids), None, version=loaded.version),
            Sampler(Options(), (), adapter.vocabulary_size, frozenset(), [], None),
            frozenset(),
            vocabulary,
            Detokenizer(vocabulary, (), frozenset()),
            StopScanner((), False),
            group=request.group or request.id,
        )

    def _generating_row(self, request: Request, loaded: LoadedAdapter) -> Row:
        if request.task == "classify":
            raise RequestError(
                f"This adapter is not a classifier. {loaded.name!r} generates text.", field="model"
            )
        text_config, chat = loaded.text_config, request.prompt
        tools = chat.tools if isinstance(chat, Chat) else None
        if tools and not text_config.turns.tools:
            raise RequestError(
                "tools: the way this model writes tool calls is not known. Its tokenizer has no "
                "response_template, and its chat template is not Hermes', Qwen's, Llama 3's or "
                "Mistral's. If it writes them in one of those ways, set `tool_format`.",
                field="tools",
            )
        prompt = self.prompts.encode(request.prompt, text_config, request.options.truncate)
        _check_prompt(prompt.ids, loaded, answer_tokens=int(loaded.decoder_start is None))
        _check_options(request.options, loaded)
        options = self._resolve(request, loaded, len(prompt.ids))

        eos_ids = frozenset(i for i in text_config.eos_ids if i < loaded.adapter.vocabulary_size)
        parser, grammar, turns = None, options.grammar, text_config.turns
        if isinstance(chat, Chat) and chat.is_parsed and (tools or turns.reasoning):
            parser = ChatTurnParser(turns, tools, prompt.text)
            grammar = turn_grammar(
                turns, tools, grammar, text_config.control_ids, prompt.text, parser.is_thinking
            )
        constraint, control_ids = None, frozenset(text_config.control_ids.values())
        shown = _special_ids_to_show(options, text_config.vocabulary, parser)
        if grammar:
            size = loaded.adapter.vocabulary_size
            constraint = GrammarConstraint(
                grammar, text_config.vocabulary, size, eos_ids, control_ids
            )
            shown |= text_config.vocabulary.special_ids - control_ids  # the grammar counts them
        elif options.ignore_eos:
            eos_ids = frozenset()
        eos_ids |= frozenset(options.stop_token_ids or ())

        history = prompt.ids if loaded.decoder_start is None else [loaded.decoder_start]
        rules = _model_rules(
            text_config.generation_config, len(history), options, eos_ids, loaded.device
        )
        has_details = options.prompt_details or options.score_from
        start = Start(
            loaded.name,
            len(prompt.ids),
            options.seed if options.do_sample else None,
            prompt.text if options.return_full_text and loaded.decoder_start is None else "",
            [text_config.vocabulary.token(i) for i in prompt.ids] if has_details else (),
            loaded.version,
        )
        return Row(
            request.id,
            loaded.adapter.for_task(options.task_id),
            prompt.ids,
            options,
            start,
            Sampler(options, history, loaded.adapter.vocabulary_size, eos_ids, rules, constraint),
            eos_ids,
            text_config.vocabulary,
            # Text keeps the space between prompt and answer. A chat's new turn has none.
            Detokenizer(text_config.vocabulary, () if prompt.is_chat else history, shown),
            StopScanner(options.stop or (), bool(options.keep_stop_text)),
            parser,
            request.group or request.id,
        )

    def _resolve(self, request: Request, loaded: LoadedAdapter, prompt_tokens: int) -> Options:
        """Key by key: the request, the deployment, the model, the dialect, transformers."""
        taken = prompt_tokens if loaded.decoder_start is None else 1
        options = loaded.text_config.defaults.over(request.fallback.over(_LAST_RESORT))
        for layer in (self._defaults, request.options):
            options = _with_implications(layer, taken).over(options)
        return replace(
            options,
            score_from=options.score_from if loaded.decoder_start is None else None,
            max_new_tokens=min(options.max_new_tokens or 1, loaded.context_length - taken),
            do_sample=options.do_sample and not _is_cold(options),
            seed=secrets.randbits(53) if options.seed is None else options.seed % 2**64,
        )


def _special_ids_to_show(
    options: Options, vocabulary: Vocabulary, parser: ChatTurnParser | None
) -> frozenset[int]:
    """Stop strings and the parser work on text, so the tokens that they look for must be in it."""
    if options.skip_special_tokens is False:
        return vocabulary.special_ids
    wanted = "\0".join([*(options.stop or ()), parser.marks if parser else ""])
    return frozenset(i for text, i in vocabulary.added_ids.items() if text in wanted)


def _is_cold(options: Options) -> bool:
    return options.temperature is not None and options.temperature < GREEDY_BELOW


def _with_implications(layer: Options, taken: int) -> Options:
    """Spell out what one layer implies, before a lower layer can contradict it."""
    sampling = (layer.temperature, layer.top_k, layer.top_p, layer.typical_p, layer.min_p)
    if layer.do_sample is None and any(value is not None for value in sampling):
        layer = replace(layer, do_sample=True)
    if layer.max_new_tokens is None and layer.max_length is not None:
        layer = replace(layer, max_new_tokens=max(1, layer.max_length - taken))
    return layer


def _check_prompt(ids: list[int], loaded: LoadedAdapter, answer_tokens: int) -> None:
    if not ids:
        raise RequestError("The prompt is empty once it is tokenized.", field="inputs")
    if len(ids) + answer_tokens > loaded.context_length:
        raise RequestError(
            f"The prompt has {len(ids)} tokens, and the context holds {loaded.context_length}, "
            "answer included. Shorten it, or set `truncate`.",
            field="inputs",
        )
    if max(ids) >= loaded.adapter.vocabulary_size:
        raise RequestError(
            f"The prompt holds the token id {max(ids)}, and the model has embeddings only for ids "
            f"below {loaded.adapter.vocabulary_size}.",
            field="inputs",
        )


def _check_options(options: Options, loaded: LoadedAdapter) -> None:
    size = loaded.adapter.vocabulary_size
    for name in ("logit_bias", "stop_token_ids"):
        if (largest := max(getattr(options, name) or [0])) >= size:
            raise RequestError(
                f"{name}: {largest} is not a token id; they end at {size - 1}.",
                field=name,
            )
    if options.score_from and not options.prompt_details and loaded.decoder_start is not None:
        raise RequestError("An encoder-decoder model cannot score its prompt.", field="echo")
    tasks = loaded.adapter.task_count
    if options.task_id is None and tasks > 1:
        raise RequestError(f"task_id: this adapter has {tasks} tasks; choose one.", field="task_id")
    if options.task_id is not None and options.task_id >= max(tasks, 1):
        raise RequestError(f"task_id: this adapter has {tasks} tasks.", field="task_id")


def _model_rules(
    config: dict[str, Any], history: int, options: Options, eos_ids: frozenset[int], device: str
) -> list[hf.LogitsProcessor]:
    """The processors that a model's generation config asks for, and requests cannot."""
    rules: list[hf.LogitsProcessor] = []
    eos = sorted(eos_ids)
    if words := config.get("bad_words_ids"):
        rules.append(hf.NoBadWordsLogitsProcessor(words, eos or None))
    if (length := config.get("min_length")) and eos and options.min_new_tokens is None:
        rules.append(hf.MinLengthLogitsProcessor(length, eos, device))
    if (first := config.get("forced_bos_token_id")) is not None:
        rules.append(hf.ForcedBOSTokenLogitsProcessor(first))
    if (last := config.get("forced_eos_token_id")) is not None:
        end = history + (options.max_new_tokens or 1)
        rules.append(hf.ForcedEOSTokenLogitsProcessor(end, last, device))
    if ids := config.get("suppress_tokens"):
        rules.append(hf.SuppressTokensLogitsProcessor(ids, device))
    if ids := config.get("begin_suppress_tokens"):
        begin = history + (history == 1 and first is not None)
        rules.append(hf.SuppressTokensAtBeginLogitsProcessor(ids, begin, device))
    return rules
