"""The options and the task of a row that generates."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from transformers import LogitsProcessor

from serve_app.engine.tasks.beams import BeamSearch
from serve_app.engine.tasks.detokenize import SpaceCleaner, StopScanner
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import Task
from serve_app.engine.tasks.sampling import GREEDY_BELOW, Sampler
from serve_app.engine.tasks.score import PromptScores
from serve_app.errors import RequestError
from serve_app.messages import Chat, Grammar, Options, RowSpec, Tools
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.settings import Settings
from serve_app.text.config import TextConfig
from serve_app.text.generation_config import token_rules
from serve_app.text.grammar import GrammarConstraint
from serve_app.text.prompts import EncodedPrompt
from serve_app.text.schemas import Validated, strictest
from serve_app.text.turns.budget import ThinkingBudget
from serve_app.text.turns.grammar import turn_grammar
from serve_app.text.turns.parser import ChatTurnParser

_LAST_RESORT = Options(max_new_tokens=128, do_sample=False, top_k=50)


class Generation:
    def __init__(self, settings: Settings, device: str) -> None:
        self._defaults = Options.pick(
            settings.generation.model_dump() | {"logprobs_mode": settings.logprobs_mode}
        )
        self._device = device

    def options(self, spec: RowSpec, loaded: LoadedAdapter, taken: int) -> Options:
        """Key by key: the request, the deployment, the model, the dialect, transformers.

        The decoder has `taken` tokens before the answer.
        """
        counted = taken
        if loaded.text_config.hears_speech:  # Whisper's `max_length` leaves its prompt out
            counted = max(0, taken - (loaded.context_length // 2 - 1))
        options = _with_its_length(loaded.text_config.defaults, counted)
        for layer in (self._defaults, spec.options):
            options = _with_implications(layer, counted).over(options)
        has_beams = (options.num_beams or 1) > 1
        # OpenAI's habit of sampling says nothing of beams.
        fallback = replace(spec.fallback, do_sample=None) if has_beams else spec.fallback
        options = options.over(fallback.over(_LAST_RESORT))
        room = options.max_new_tokens or 0
        if room < 1:
            raise RequestError(
                f"max_length: the prompt has {taken} tokens, so {options.max_length} leaves none "
                "for the answer. Raise it, or set `max_new_tokens`.",
                field="max_length",
            )
        _check_beams(spec, options, loaded.engine.limits.max_rows)
        is_decoder = loaded.text_config.decoder_start is None
        return replace(
            options,
            score_from=options.score_from if is_decoder else None,
            max_new_tokens=min(room, loaded.context_length - taken),
            do_sample=options.do_sample and not _is_cold(options),
            seed=secrets.randbits(53) if options.seed is None else options.seed % 2**64,
        )

    def task(
        self,
        spec: RowSpec,
        loaded: LoadedAdapter,
        prompt: EncodedPrompt,
        options: Options,
        history: list[int],
        last_rules: Sequence[LogitsProcessor] = (),
    ) -> Task:
        """`history` is what the decoder has before the answer."""
        answer = partial(self._answer, spec, loaded, prompt, history, last_rules)
        if (options.num_beams or 1) == 1:
            return answer(options)
        return BeamSearch(options, partial(answer, replace(options, do_sample=False)))

    def _answer(
        self,
        spec: RowSpec,
        loaded: LoadedAdapter,
        prompt: EncodedPrompt,
        history: list[int],
        last_rules: Sequence[LogitsProcessor],
        options: Options,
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
        eos_ids = frozenset(i for i in options.eos_token_id or text_config.eos_ids if i < size)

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

        config = text_config.generation_config
        rules = [*token_rules(config, len(history), options, eos_ids, self._device), *last_rules]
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
            detokenizer=vocabulary.detokenizer(() if prompt.is_chat else history, shown),
            stops=StopScanner(stops, keep_stop_text),
            spaces=SpaceCleaner(vocabulary) if cleans else None,
            parser=checker,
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


def _check_beams(spec: RowSpec, options: Options, max_rows: int) -> None:
    beams = options.num_beams or 1
    if beams > max_rows:
        message = f"num_beams: this server runs at most {max_rows} rows at once."
        raise RequestError(message, field="num_beams")
    if (options.num_return_sequences or 1) > beams:
        raise RequestError(
            f"num_return_sequences: {beams} beams cannot give {options.num_return_sequences} "
            "answers. Raise `num_beams`, or sample.",
            field="num_return_sequences",
        )
    if beams > 1 and options.is_one_of_several:
        raise RequestError(
            f"num_beams: this model searches with {beams} beams by default. For several answers, "
            f"send `num_beams`: {beams} gives its best beams, and 1 gives samples.",
            field="num_beams",
        )
    if beams > 1 and (spec.has_a_grammar or options.thinking_token_budget is not None):
        raise RequestError(
            "num_beams: beams cannot be held to a grammar, to tools' schemas or to a thinking "
            "budget. Set `num_beams: 1`.",
            field="num_beams",
        )


def _is_cold(options: Options) -> bool:
    return options.temperature is not None and options.temperature < GREEDY_BELOW


def _with_implications(layer: Options, taken: int) -> Options:
    """Spell out what one layer implies, before a lower layer can contradict it."""
    if layer.asks_to_sample:
        layer = replace(layer, do_sample=True)
    return _with_its_length(layer, taken)


def _with_its_length(layer: Options, taken: int) -> Options:
    if layer.max_new_tokens is None and layer.max_length is not None:
        return replace(layer, max_new_tokens=layer.max_length - taken)
    return layer
