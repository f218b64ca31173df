"""Refuse the keys that a client must have meant to change its answer. Others are ignored."""

import difflib
import re
from collections.abc import Mapping, Set
from functools import lru_cache
from itertools import islice

from serve_app.errors import RequestError
from serve_app.protocols.payload import Payload

NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """num_beams num_beam_groups best_of n num_return_sequences length_penalty guidance_scale
        encoder_repetition_penalty repeat_penalty tfs tfs_z""".split(),
        (1,),
    ),
    **dict.fromkeys(
        """use_beam_search watermark watermarking_config penalty_alpha epsilon_cutoff eta_cutoff
        diversity_penalty encoder_no_repeat_ngram_size top_h top_a dola_layers max_time min_length
        exponential_decay_length_penalty sequence_bias bad_words bad_words_ids force_words_ids
        suppress_tokens begin_suppress_tokens allowed_token_ids tools functions documents suffix
        prefix audio web_search_options merged_adapters return_k_alternatives chat_template
        truncation_side structured_outputs guided_json guided_regex guided_choice guided_grammar
        guided_whitespace_pattern structural_tag json_schema regex ebnf return_tokens_as_token_ids
        return_token_ids prompt_embeds logits_processors logits_processor custom_logit_processor
        echo system system_prompt tool_prompt thinking_token_budget mirostat mirostat_mode
        dry_multiplier xtc_probability dynatemp_range model_id model_name chat_template_kwargs
        continue_final_message reasoning_effort input_type max_tokens_per_doc
        """.split(),
        (0, "", [], {}),
    ),
    **dict.fromkeys(  # here 0 means something
        "eos_token_id forced_bos_token_id forced_eos_token_id prompt_logprobs stride".split(), ([],)
    ),
    **dict.fromkeys(
        """max_output_tokens max_gen_len max_tokens_to_sample n_predict num_predict random_seed
        enable_thinking reasoning thinking""".split(),
        (),
    ),
    "add_generation_prompt": (True,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
"""Parameters of other servers that would change the output, with the values that would not."""

_INSTEAD = {
    **dict.fromkeys(("tools", "chat_template_kwargs", "reasoning_effort"), "/v1/chat/completions"),
    "functions": "tools",
    "eos_token_id": "stop_token_ids",
    "min_length": "min_new_tokens",
    "return_k_alternatives": "top_n_tokens",
    "structured_outputs": "response_format",
    "guided_json": "response_format",
    "guided_regex": "response_format",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "input_type": "prompt_name",
    "max_tokens_per_doc": "truncation and max_length",
    "stride": "several shorter texts",
    **dict.fromkeys(("model_id", "model_name"), "model"),
    **dict.fromkeys(("system", "system_prompt"), "a system message"),
    **dict.fromkeys(("enable_thinking", "reasoning", "thinking"), "reasoning_effort"),
    **dict.fromkeys(
        "max_output_tokens max_gen_len max_tokens_to_sample n_predict num_predict".split(),
        "max_tokens",
    ),
}
_NAMES_AN_ADAPTER = re.compile(r"adapter(?!_source)|(?<![a-z])(q?lora|peft)")

_NEAR = 0.85
_MOST_KEYS = 200
_LONGEST_KEY = 80


def refuse_unknown_keys(
    extra: Mapping[str, object], known: frozenset[str], given: Set[str]
) -> None:
    """`given` are the known keys that the request has. A key beside one is no slip for it."""
    if len(extra) > _MOST_KEYS:
        raise RequestError(f"The request has over {_MOST_KEYS} keys that are no parameters.")
    for key, value in extra.items():
        name = key[:_LONGEST_KEY]
        if name in known:  # a second spelling of a parameter
            continue
        if name in NOT_IMPLEMENTED:
            if value not in NOT_IMPLEMENTED[name]:
                hint = f" Use {_INSTEAD[name]}." if name in _INSTEAD else ""
                raise RequestError(f"{name} is not supported.{hint}", field=name)
        elif _NAMES_AN_ADAPTER.search(_snake_case(name)):
            if value:  # ignoring it would answer from the wrong weights
                raise RequestError(f"{name} is not a parameter. Use adapter_id.", field=name)
        else:
            _refuse_near_miss(name, known, given)


def refuse_near_misses(payload: Payload) -> None:
    """For a payload that passes its other keys on to one that does not know its own."""
    known = frozenset(type(payload).model_fields)
    for key in islice(payload.model_extra or (), _MOST_KEYS):
        _refuse_near_miss(key[:_LONGEST_KEY], known, payload.model_fields_set)


def _refuse_near_miss(name: str, known: frozenset[str], given: Set[str]) -> None:
    meant = _near_miss(name, known)
    if meant and meant not in given:
        raise RequestError(f"{name} is not a parameter. Did you mean {meant}?", field=name)


@lru_cache(1024)
def _near_miss(name: str, known: frozenset[str]) -> str | None:
    return next(iter(difflib.get_close_matches(_snake_case(name), sorted(known), 1, _NEAR)), None)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[A-Z]$)|-", "_", name).lower()
