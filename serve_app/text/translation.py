"""Tell a translation model its two languages, in the way that its family takes them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.errors import RequestError, did_you_mean, listed
from serve_app.text.config import TextConfig
from serve_app.text.encoding import added_around, private_tokenizer, special_tokens_around

_T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")


@dataclass(frozen=True)
class Translation:
    prefix: str = ""
    """Text that goes before the input, as for T5."""
    around: tuple[list[int], list[int]] | None = None
    """The special tokens before and after the input, where they name its language, as for NLLB."""
    first_token: int | None = None
    """The answer is made to begin with it."""

    def marked(self, ids: list[int], config: TextConfig) -> list[int]:
        """`ids` were encoded for the language that the tokenizer was saved with."""
        if self.around is None:
            return ids
        before, after = added_around(config)
        return self.around[0] + ids[len(before) : len(ids) - len(after)] + self.around[1]


def translation(
    source: str | None, target: str | None, config: TextConfig, tasks: Mapping[str, Any]
) -> Translation:
    """`tasks` is the `task_specific_params` of the model's config."""
    tokenizer = config.vocabulary.tokenizer
    if config.decoder_start is not None and hasattr(tokenizer, "set_src_lang_special_tokens"):
        return _by_language_codes(source, target, config)
    prefixes = {}
    for name, task in tasks.items():
        pair = _T5_TASK.fullmatch(name)
        if pair:
            prefixes[pair[1], pair[2]] = task.get("prefix", "")
    if getattr(tokenizer, "target_lang", None):  # Marian has a model for each pair
        prefixes[tokenizer.source_lang, tokenizer.target_lang] = ""
        for code in tokenizer.supported_language_codes:
            prefixes[tokenizer.source_lang, code.strip("<>")] = f"{code} "
    for (its_source, its_target), prefix in prefixes.items():
        if source in (its_source, None) and target == its_target:
            return Translation(prefix)
    pairs = listed((" to ".join(pair) for pair in prefixes), 10)
    known = f"It has {pairs}." if pairs else "Say what you want in the prompt, as in training."
    message = f"src_lang and tgt_lang: this model has no such pair of languages. {known}"
    raise RequestError(message, field="tgt_lang")


def _by_language_codes(source: str | None, target: str | None, config: TextConfig) -> Translation:
    around = None
    if source:
        _code_id(source, "src_lang", config)
        with private_tokenizer(config.vocabulary, "languages") as tokenizer:
            tokenizer.src_lang = source
            around = special_tokens_around(tokenizer)
    first_token = _code_id(target, "tgt_lang", config) if target else None
    return Translation(around=around, first_token=first_token)


def _code_id(code: str, field: str, config: TextConfig) -> int:
    vocabulary = config.vocabulary
    roles = vocabulary.tokenizer.special_tokens_map.values()
    added = {text: i for text, i in vocabulary.added_ids.items() if text not in roles}
    codes: Mapping[str, int] = getattr(vocabulary.tokenizer, "lang_code_to_id", None) or added
    if code not in codes:
        raise RequestError(
            f"{field}: this model has no language {code[:40]!r}.{did_you_mean(code, codes)} "
            f"It has {listed(codes)}.",
            field=field,
        )
    return codes[code]
