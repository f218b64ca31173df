"""Encode a text or a pair as sentence-transformers and transformers' pipelines do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serve_app.adapters.heads.kinds import InputRules
from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.errors import RequestError, did_you_mean, listed
from serve_app.messages import Chat, Options, Pair, Truncation
from serve_app.text.config import TextConfig
from serve_app.text.encoding import private_tokenizer
from serve_app.text.prompts import PromptEncoder
from serve_app.text.truncation import clipped, shared_length, too_long

_ROLES = {
    **dict.fromkeys(("query", "search_query", "retrieval.query", "retrieval_query"), "query"),
    **dict.fromkeys(
        "document passage search_document retrieval.passage retrieval_document".split(), "document"
    ),
}
"""From the `input_type` or `task` of Cohere, Voyage, NVIDIA, Jina and Google."""
_PROMPTS_OF_A_ROLE = {"query": ["query"], "document": ["document", "passage", "corpus"]}
"""In the order in which `encode_query` and `encode_document` look for them."""


@dataclass(frozen=True, kw_only=True)
class Cut:
    length: int
    """The most tokens that the model is to read."""
    is_allowed: bool
    keeps_end: bool = False
    strategy: Truncation = "longest_first"
    """Which text of a pair is cut."""


@dataclass(frozen=True, kw_only=True)
class HeadInput:
    ids: list[int]
    token_types: list[int] | None = None
    prompt_tokens: int = 0
    """How many of them come before the text itself."""
    offsets: list[tuple[int, int]] | None = None
    is_special: list[int] = field(default_factory=list)
    words: list[int | None] = field(default_factory=list)
    """In a window, each token's word of the long text. None for any other token."""


def role_of(options: Options) -> str | None:
    """`query` or `document`, if the request says which its texts are."""
    return _ROLES.get((options.input_type or "").lower())


def chosen_prompt(rules: InputRules, options: Options) -> str:
    """The text that goes before each input: the request's own, or one that was saved."""
    if options.instruction is not None:
        if options.prompt_name:
            raise RequestError("Give a prompt or prompt_name, not both.", field="prompt_name")
        return options.instruction
    if options.prompt_name is not None:
        return _saved_prompt(rules, options.prompt_name, "prompt_name")
    role = role_of(options)
    if options.input_type and (role is None or options.input_type in rules.prompts):
        return _saved_prompt(rules, options.input_type, "input_type")
    # A model that has no prompt for a role reads queries and documents alike.
    names = [*_PROMPTS_OF_A_ROLE.get(role or "", ()), rules.default_prompt or ""]
    return next((rules.prompts[name] or "" for name in names if name in rules.prompts), "")


def _saved_prompt(rules: InputRules, name: str, field: str) -> str:
    if name not in rules.prompts:
        choices = f"It has {listed(rules.prompts)}." if rules.prompts else "It has none."
        raise RequestError(
            f"{field}: this model has no prompt {name[:100]!r}."
            f"{did_you_mean(name, rules.prompts)} {choices}",
            field=field,
        )
    return rules.prompts[name] or ""


def first_tokens(text: str, count: int, config: TextConfig) -> str:
    """The start of the text, as far as so many tokens reach."""
    tokenizer = config.vocabulary.tokenizer
    text = clipped(text, config, count, None, keep_end=False)
    options = {"add_special_tokens": False, "return_offsets_mapping": tokenizer.is_fast}
    encoded = tokenizer(text, verbose=False, **options)
    if len(encoded["input_ids"]) <= count:
        return text
    if tokenizer.is_fast:
        return text[: encoded["offset_mapping"][count - 1][1]]
    return config.vocabulary.decode(encoded["input_ids"][:count])


def encode_plainly(
    given: str | Pair,
    prompt: str,
    rules: InputRules,
    config: TextConfig,
    cut: Cut,
    add_special_tokens: bool,
) -> HeadInput:
    texts = [prompt + given] if isinstance(given, str) else [prompt + given.first, given.second]
    if rules.lower_case:
        texts = [text.lower() for text in texts]
    limit = cut.length if cut.is_allowed else None
    texts = [clipped(text, config, limit, cut.length, cut.keeps_end) for text in texts]
    tokenizer = config.vocabulary.tokenizer
    wanted = {
        "return_offsets_mapping": tokenizer.is_fast,
        "return_special_tokens_mask": True,
        "add_special_tokens": add_special_tokens,
    }
    encoded = _tokenize(tokenizer, texts, verbose=False, **wanted)
    if limit and len(encoded["input_ids"]) > limit:
        if limit <= tokenizer.num_special_tokens_to_add(pair=len(texts) > 1):
            raise RequestError(f"truncate: {limit} tokens leave no room.", field="truncate")
        encoded = _cut(config.vocabulary, texts, cut, wanted)
    return HeadInput(
        ids=encoded["input_ids"],
        token_types=encoded.get("token_type_ids"),
        prompt_tokens=_prompt_tokens(prompt, config),
        offsets=encoded.get("offset_mapping"),
        is_special=encoded["special_tokens_mask"],
    )


def encode_windows(
    given: str | Pair,
    config: TextConfig,
    length: int,
    stride: int,
    most_windows: int,
    add_special_tokens: bool,
) -> list[HeadInput]:
    """Windows of `length` tokens over a text, or over a pair's second. They share `stride`."""
    *before, text = [given] if isinstance(given, str) else [given.first, given.second]
    tokenizer = config.vocabulary.tokenizer
    for question in before:
        clipped(question, config, None, length, keep_end=False)  # it raises if far too long
    taken = sum(len(tokenizer.encode(each, add_special_tokens=False)) for each in before)
    room = length - taken - tokenizer.num_special_tokens_to_add(pair=bool(before))
    if room <= stride:
        message = f"stride: a window has room for {max(room, 0)} tokens of the text, so it cannot"
        raise RequestError(f"{message} share {stride} with the next.", field="stride")
    most_tokens = stride + most_windows * (room - stride)
    clipped(text, config, None, most_tokens, keep_end=False)
    count = len(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    if count > most_tokens:
        raise too_long(count, most_tokens, "Send it in parts.")
    with private_tokenizer(config.vocabulary, "cutting") as cutter:
        cutter.truncation_side = "right"
        batch = cutter(
            *([each] for each in (*before, text)),
            add_special_tokens=add_special_tokens,
            truncation="only_second" if before else True,
            max_length=length,
            stride=stride,
            return_overflowing_tokens=True,
        )
    has_types = "token_type_ids" in batch
    return [
        HeadInput(
            ids=window.ids,
            token_types=window.type_ids if has_types else None,
            offsets=window.offsets,
            is_special=window.special_tokens_mask,
            words=[
                word if side == len(before) else None
                for word, side in zip(window.word_ids, window.sequence_ids, strict=True)
            ],
        )
        for window in batch.encodings
    ]


def encode_as_chat(
    given: str | Pair,
    prompt: str,
    rules: InputRules,
    config: TextConfig,
    cut: Cut,
    prompts: PromptEncoder,
) -> HeadInput:
    """A chat that is cut keeps the template's ending, at which its head reads."""
    limit = cut.length if cut.is_allowed else None
    texts = {"user": given} if isinstance(given, str) else _by_role(given)
    messages = []
    for role, text in texts.items():
        messages.append({"role": role, "content": clipped(text, config, limit, cut.length, False)})
    chat = chat_by_rules(messages, prompt, rules)
    ids = prompts.encode(chat, config).ids
    if limit and len(ids) > limit:
        other = replace(chat, messages=[*chat.messages[:-1], messages[-1] | {"content": "0"}])
        ending = min(shared_length(ids[::-1], prompts.encode(other, config).ids[::-1]), limit)
        ids = ids[: limit - ending] + ids[len(ids) - ending :]
    return HeadInput(ids=ids)


def chat_by_rules(messages: Sequence[Mapping[str, Any]], prompt: str, rules: InputRules) -> Chat:
    system = [{"role": "system", "content": prompt}] if prompt else []
    arguments = dict(rules.template_arguments)
    arguments.pop("restore_suffix", None)
    return Chat(
        [*system, *messages], arguments.pop("add_generation_prompt", False), False, arguments
    )


def asks_about_documents(config: TextConfig) -> bool:
    """Whether its chat template was written for the roles of a reranker."""
    source = config.chat_template.default.replace("'", '"') if config.chat_template else ""
    return all(f'"{role}"' in source for role in _by_role(Pair("", "")))


def _by_role(pair: Pair) -> dict[str, str]:
    return {"query": pair.first, "document": pair.second}


def _cut(vocabulary: Vocabulary, texts: list[str], cut: Cut, wanted: dict[str, bool]) -> Any:
    with private_tokenizer(vocabulary, "cutting") as tokenizer:
        tokenizer.truncation_side = "left" if cut.keeps_end else "right"
        try:
            return _tokenize(
                tokenizer, texts, truncation=cut.strategy, max_length=cut.length, **wanted
            )
        except Exception:  # the tokenizers library raises no narrower kind
            message = f"truncation: {cut.strategy} cannot cut this input to {cut.length} tokens."
            raise RequestError(message, field="truncation") from None


def _tokenize(tokenizer: Any, texts: list[str], **options: object) -> dict[str, Any]:
    """As a batch of one, since otherwise a pair whose second text is empty becomes one text."""
    batch = tokenizer(*([text] for text in texts), **options)
    return {name: values[0] for name, values in batch.items()}


def _prompt_tokens(prompt: str, config: TextConfig) -> int:
    if not prompt:
        return 0
    ids = config.vocabulary.tokenizer.encode(prompt)
    return len(ids) - (ids[-1] in config.vocabulary.special_ids)
