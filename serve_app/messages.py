"""What a client asks for: the one row that every dialect translates its requests to."""

import hashlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

BASE_NAME = "base"
"""Asks for the base model without any adapter."""

DEFAULT_NAME = "default"
DEFAULT_NAMES = frozenset({DEFAULT_NAME, "", "tgi", "dummy"})
"""What clients send when their user chose no model."""


def plain_adapter_name(name: str | None) -> str:
    return DEFAULT_NAME if name is None or name in DEFAULT_NAMES else name


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "lark"]
    source: str
    field: str = "grammar"
    """The request's key, for error messages."""


Activation = Literal["softmax", "sigmoid", "none"]
Truncation = Literal["do_not_truncate", "longest_first", "only_first", "only_second"]


@dataclass(frozen=True)
class Options:
    """How to generate. None means that this layer of defaults has no opinion."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_return_sequences: int | None = None
    is_one_of_several: bool | None = None
    """Whether other rows sample the same prompt."""
    renormalize_logits: bool | None = None
    min_length: int | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    suppress_tokens: Sequence[int] | None = None
    eos_token_id: Sequence[int] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    keep_stop_text: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    grammar: Grammar | None = None
    top_logprobs: int | None = None
    """Set, even to 0, to get each token's log probability."""
    logprobs_mode: Literal["raw", "processed"] | None = None
    return_token_ids: bool | None = None
    truncate: int | None = None
    return_full_text: bool | None = None
    prompt_details: bool | None = None
    prompt_logprobs: int | None = None
    """How many alternatives each scored token of the prompt gets, if not `top_logprobs`."""
    score_from: int | None = None
    """Set, to 1 or more, to get the log probabilities of the prompt's tokens from this one on."""
    task_id: int | None = None
    add_special_tokens: bool | None = None
    truncation: Truncation | None = None
    """Whether and how a prompt that is too long is cut."""
    keep_end: bool | None = None
    """Whether a prompt that is cut loses its start."""
    clean_up_tokenization_spaces: bool | None = None
    thinking_token_budget: int | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    instruction: str | None = None
    """The text of a prompt, in place of a saved one."""
    max_tokens_per_doc: int | None = None
    function_to_apply: Activation | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    aggregation_strategy: str | None = None
    ignore_labels: Sequence[str] | None = None
    stride: int | None = None
    """How many tokens the windows of a long document overlap by."""
    max_seq_len: int | None = None
    max_answer_len: int | None = None
    max_question_len: int | None = None
    handle_impossible_answer: bool | None = None
    align_to_words: bool | None = None
    language: str | None = None
    speech_task: Literal["transcribe", "translate"] | None = None
    timestamps: Literal["segment", "word", False] | None = None
    """`word` gives those of segments too."""

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The options among `values`; other keys are passed over."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})

    @property
    def asks_to_sample(self) -> bool:
        """A parameter of sampling implies `do_sample`."""
        sampling = (self.temperature, self.top_k, self.top_p, self.typical_p, self.min_p)
        if self.do_sample is None:
            return any(value is not None for value in sampling)
        return self.do_sample

    def over(self, defaults: Self) -> Self:
        """These options, with each gap filled from `defaults`."""
        return replace(defaults, **{k: v for k, v in vars(self).items() if v is not None})


@dataclass(frozen=True)
class Tools:
    definitions: Sequence[Mapping[str, Any]]
    """In OpenAI's shape."""
    required: Sequence[str] = ()
    """If any are named, the answer must call one of them."""
    parallel: bool = True
    allowed: Sequence[str] = ()
    """If any are named, it may call no others."""

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [tool["function"] for tool in self.definitions]

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        names = self.required or self.allowed
        return [each for each in self.functions if not names or each["name"] in names]

    @property
    def must_fit(self) -> bool:
        """Whether calls are held to their schemas, even where the model need make none."""
        is_strict = any(function.get("strict") for function in self.functions)
        return bool(is_strict or self.required or self.allowed)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, repr=False)
class Image:
    source: bytes | str
    """The bytes of its file, or its address."""
    longest_side: int | None = None
    """If it is set, the image is shrunk to so many pixels before the model's processor sees it."""

    def __repr__(self) -> str:
        content = self.source if isinstance(self.source, bytes) else ascii(self.source).encode()
        return f"Image({hashlib.sha256(content).hexdigest()}, {self.longest_side})"


Part = dict[str, Any]
"""As templates take it: `type`, then `text` or an Image under `image`, and any other keys."""
Content = str | Sequence[Part]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def parts_of(content: Content) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else list(content)


def text_of(content: Content) -> str:
    return "".join(part["text"] for part in parts_of(content) if part["type"] == "text")


def images_of(content: Content) -> list[Image]:
    return [part["image"] for part in parts_of(content) if part["type"] == "image"]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    """As templates take them. Each `content` is a Content."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools | None = None
    is_parsed: bool = False
    """Whether reasoning and tool calls are to come apart from the answer's text."""
    processor_arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the processor of its images."""


@dataclass(frozen=True)
class Pair:
    """Two texts that are judged together, such as a query and a document."""

    first: str
    second: str


@dataclass(frozen=True, repr=False)
class Audio:
    content: bytes
    """The bytes of its file."""
    earlier_text: str = ""
    """Whisper reads it as what was said before, which steers spelling and style."""


Prompt = str | dict[str, str] | list[int] | Chat | Pair | Audio
"""Text, the prompt template's named fields, token ids, a conversation, two texts, or speech."""

Task = Literal["generate", "classify", "tag", "rerank", "embed", "extract", "transcribe"]
"""What a model does. One that classifies with a single label also reranks, and the reverse."""


Blend = tuple[tuple[str, float], ...]
"""Adapters that are added up, each with its weight."""


def images_in(prompt: Prompt) -> list[Image]:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return [image for message in messages for image in images_of(message["content"])]


@dataclass(frozen=True)
class Access:
    """Which of one base's names an API key may see, and how they are written for it."""

    key: str = ""
    """The key's name."""
    patterns: tuple[str, ...] = ("*",)
    base: str = ""
    """The base's name, where there are several."""

    @property
    def sees_all(self) -> bool:
        return "*" in self.patterns

    def public(self, name: str) -> str:
        if not self.base:
            return name
        return self.base if name == DEFAULT_NAME else f"{self.base}:{name}"

    def allows(self, name: str) -> bool:
        spellings = {self.public(name), f"{self.base}:{name}" if self.base else name}
        return any(fnmatchcase(each, pattern) for each in spellings for pattern in self.patterns)


ANYONE = Access()


@dataclass(frozen=True)
class Caller:
    """What a request says of who sent it, and what its key says."""

    cache_salt: str | None = None
    cache_key: str | None = None
    user: str | None = None
    priority: int | None = None
    """Lower goes first."""
    access: Access = ANYONE


@dataclass(frozen=True)
class RowSpec:
    """One prompt that is to get one answer. A request has one such row, or several."""

    prompt: Prompt
    options: Options = Options()
    adapter: str | None = None
    fallback: Options = Options()
    """The dialect's defaults, which rank below the deployment's and the model's."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    request_id: str | None = None
    """The same for all rows of one request. It is ours, and no client can choose it."""
    reports_compiling: bool = False
    """Whether the row is to send `Compiled`, if it has a grammar."""
    is_traced: bool = False
    """Whether its Start is to say where its time went."""
    task: Task | Literal["either", "pool"] = "generate"
    """`either` is the adapter's own task, unless the deployment's `model` generates. `pool` is
    the same, for a request that has too many rows to generate."""
    caller: Caller = Caller()
    blend: Blend = ()
    """If it is set, `adapter` only says where the row is best sent."""

    @property
    def has_a_grammar(self) -> bool:
        tools = self.prompt.tools if isinstance(self.prompt, Chat) else None
        return bool(self.options.grammar or (tools and tools.must_fit))

    @property
    def alias_key(self) -> str:
        """Rows with the same key get the same side of a weighted alias."""
        return self.caller.user or self.caller.cache_key or self.request_id or self.id


@dataclass(frozen=True)
class Load:
    """A request to serve the adapter at `path` under `name`."""

    name: str
    path: str
    replaces: bool
    asked_at: float = field(default_factory=time.time)
