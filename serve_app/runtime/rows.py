"""Turn a request into a row that an engine can run, or say why it cannot be."""

import secrets
from dataclasses import replace
from typing import Any

import transformers as hf

from serve_app.engine.padded import task_count
from serve_app.engine.row import Row
from serve_app.engine.sampling import GREEDY_BELOW, Sampler
from serve_app.errors import RequestError
from serve_app.messages import Options, Request, Start
from serve_app.runtime.grammar import GrammarConstraint
from serve_app.runtime.loader import Served
from serve_app.runtime.prompts import PromptEncoder
from serve_app.settings import Settings

_LAST_RESORT = Options(max_new_tokens=128, do_sample=False, top_k=50)


class RowFactory:
    def __init__(self, settings: Settings) -> None:
        self.prompts = PromptEncoder(settings)
        self._defaults = Options.pick(settings.generation.model_dump())

    def make(self, request: Request, served: Served) -> Row:
        voice = served.voice
        prompt = self.prompts.encode(request.prompt, voice, request.options.truncate)
        _check_prompt(prompt.ids, served)
        _check_options(request.options, served)
        options = self._resolve(request, served, len(prompt.ids))

        eos_ids = frozenset(i for i in voice.eos_ids if i < served.vocabulary_size)
        constraint = None
        if options.grammar:
            constraint = GrammarConstraint(
                options.grammar, voice.vocabulary, served.vocabulary_size, eos_ids
            )
        elif options.ignore_eos:
            eos_ids = frozenset()
        eos_ids |= frozenset(options.stop_token_ids or ())

        history = len(prompt.ids) if served.decoder_start is None else 1
        rules = _model_rules(voice.generation_config, history, options, eos_ids, served.device)
        start = Start(
            served.name,
            len(prompt.ids),
            options.seed if options.do_sample else None,
            prompt.text if options.return_full_text and served.decoder_start is None else "",
            [voice.vocabulary.token(i) for i in prompt.ids] if options.prompt_details else (),
        )
        return Row(
            request.id,
            served.weights,
            prompt.ids,
            options,
            start,
            sampler=Sampler(options, eos_ids, rules, constraint),
            vocabulary=voice.vocabulary,
            eos_ids=eos_ids,
            continues_text=not prompt.is_chat,
            decoder_start=served.decoder_start,
        )

    def _resolve(self, request: Request, served: Served, prompt_tokens: int) -> Options:
        """Key by key: the request, the deployment, the model, the dialect, transformers."""
        taken = prompt_tokens if served.decoder_start is None else 1
        options = served.voice.defaults.over(request.fallback.over(_LAST_RESORT))
        for layer in (self._defaults, request.options):
            options = _with_implications(layer, taken).over(options)
        return replace(
            options,
            max_new_tokens=min(options.max_new_tokens or 1, served.context_length - taken),
            do_sample=options.do_sample and not _is_cold(options),
            seed=secrets.randbits(53) if options.seed is None else options.seed % 2**64,
        )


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


def _check_prompt(ids: list[int], served: Served) -> None:
    if not ids:
        raise RequestError("The prompt is empty once it is tokenized.", field="inputs")
    if len(ids) + (served.decoder_start is None) > served.context_length:
        raise RequestError(
            f"The prompt has {len(ids)} tokens, and the context holds {served.context_length}, "
            "answer included. Shorten it, or set `truncate`.",
            field="inputs",
        )
    if max(ids) >= served.vocabulary_size:
        raise RequestError(
            f"The prompt holds the token id {max(ids)}, and the model has embeddings only for ids "
            f"below {served.vocabulary_size}.",
            field="inputs",
        )


def _check_options(options: Options, served: Served) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (largest := max(getattr(options, name) or [0])) >= served.vocabulary_size:
            raise RequestError(
                f"{name}: {largest} is not a token id; they end at {served.vocabulary_size - 1}.",
                field=name,
            )
    tasks = task_count(served.weights.model)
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
