"""Read a saved generation config: each key is applied, changes nothing, or is a finding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers as hf
from pydantic import ValidationError
from torch.nn.functional import pad

from serve_app.base.limits import context_length
from serve_app.errors import listed
from serve_app.files.locate import Artifact
from serve_app.files.sources import optional_json
from serve_app.findings import Code, Finding
from serve_app.known_keys import OFF, always, unapplied, when
from serve_app.messages import Options
from serve_app.settings.text import GenerationDefaults

_DEFAULTS = """max_new_tokens min_new_tokens do_sample temperature top_k top_p typical_p min_p
    repetition_penalty frequency_penalty presence_penalty no_repeat_ngram_size stop_strings
    skip_special_tokens num_beams length_penalty early_stopping max_length""".split()
_TOKEN_RULES = """bos_token_id eos_token_id decoder_start_token_id forced_bos_token_id
    forced_eos_token_id bad_words_ids min_length suppress_tokens begin_suppress_tokens
    renormalize_logits""".split()
_OF_SPEECH = """alignment_heads forced_decoder_ids is_multilingual lang_to_id task_to_id language
    task max_initial_timestamp_index no_timestamps_token_id prev_sot_token_id
    return_timestamps""".split()
_IN_A_REQUEST = "min_length bad_words_ids suppress_tokens forced_bos_token_id forced_eos_token_id"
_HARMLESS = {
    # Notes, and what steers only how `generate` computes or reports.
    **always(
        """transformers_version unsloth_version trust_remote_code attn_implementation chat_format
        max_window_size pad_token_id use_cache cache_config max_cache_len compile_config
        disable_compile continuous_batching_config prefill_chunk_size low_memory output_attentions
        output_hidden_states output_scores output_logits return_dict_in_generate
        remove_invalid_values"""
    ),
    # Guessing ahead, which leaves the answer as it is.
    **always(
        """use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
        prompt_lookup_num_tokens max_matching_ngram_size"""
    ),
    # `generate` does not read it.
    **always("seed"),
    **when([1], "num_beam_groups num_return_sequences guidance_scale"),
    **when([1], "encoder_repetition_penalty"),
    **when(
        OFF,
        """penalty_alpha epsilon_cutoff eta_cutoff diversity_penalty encoder_no_repeat_ngram_size
        token_healing""",
    ),
    **when(
        """dynamic static hybrid hybrid_chunked sliding_window offloaded offloaded_static
        offloaded_hybrid offloaded_hybrid_chunked paged mamba""".split(),
        "cache_implementation",
    ),
}


def saved_generation_config(artifact: Artifact) -> dict[str, Any]:
    return optional_json(artifact.folder / "generation_config.json")


def defaults_of(config: Mapping[str, Any], model: hf.PreTrainedConfig) -> Options:
    usable = _usable_defaults(config) | {"renormalize_logits": config.get("renormalize_logits")}
    # Many a decoder's only repeats the size of its context, which ends an answer anyway.
    if not model.is_encoder_decoder and (usable.get("max_length") or 0) >= context_length(model):
        del usable["max_length"]
    return Options.pick(usable | {"stop": usable.get("stop_strings")})


def unapplied_settings(
    name: str, config: Mapping[str, Any], hears_speech: bool = False
) -> Iterator[Finding]:
    """Report the keys with which `generate` could give other answers than we do."""
    public = {key: value for key, value in config.items() if not key.startswith("_")}
    of_speech = _OF_SPEECH if hears_speech else ()
    keys = unapplied(public, [*_usable_defaults(config), *_TOKEN_RULES, *of_speech], _HARMLESS)
    if keys:
        yield Finding(
            Code.GENERATION_CONFIG,
            f"The generation config of {name!r} sets {listed(keys)}, which cannot be applied. "
            "Serve a copy without that.",
        )


def token_rules(
    config: Mapping[str, Any], history: int, options: Options, eos_ids: frozenset[int], device: str
) -> list[hf.LogitsProcessor]:
    """Those that the config or the request asks for. `history` tokens come before the answer."""
    asked = {key: getattr(options, key) for key in _IN_A_REQUEST.split()}
    config = {**config, **{key: value for key, value in asked.items() if value is not None}}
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
        rules.append(_Suppress(config["suppress_tokens"], device))
    if config.get("begin_suppress_tokens"):
        begin = history + (history == 1 and first is not None)
        ids = config["begin_suppress_tokens"]
        rules.append(_Suppress(ids, device, only_at=begin))
    return rules


class _Suppress:
    """transformers' own two search the whole vocabulary for these ids, at every step."""

    def __init__(self, ids: Sequence[int], device: str, only_at: int | None = None) -> None:
        self._ids = torch.tensor(ids, device=device)
        self._only_at = only_at

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._only_at not in (None, input_ids.shape[1]):
            return scores
        known = self._ids.clamp(max=scores.shape[1])  # an id past the end hits the padding
        return pad(scores, (0, 1)).index_fill_(1, known, -torch.inf)[:, :-1]


def _usable_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's defaults whose values a request could have too."""
    usable = {}
    for key in _DEFAULTS:
        ours = "stop" if key == "stop_strings" else key
        with suppress(ValidationError):
            usable[key] = getattr(GenerationDefaults.model_validate({ours: config.get(key)}), ours)
    return usable
