"""The prompt and the task of a row that does not generate."""

from dataclasses import dataclass, replace
from typing import Any

from serve_app.adapters.heads.kinds import Classifier, Embedder, Head, InputRules, token_scorer
from serve_app.engine.tasks.pooling import Classify, Embed, Pooling, Tag
from serve_app.errors import RequestError
from serve_app.messages import Audio, Chat, Options, Pair, Prompt, RowSpec, Task, Truncation
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.settings import Settings
from serve_app.text import head_inputs
from serve_app.text.encoding import added_around
from serve_app.text.entities import entity_finder
from serve_app.text.head_inputs import Cut, HeadInput
from serve_app.text.images import ProcessedImages
from serve_app.text.prompts import EncodedPrompt, Length, PromptEncoder
from serve_app.text.truncation import too_long

KINDS: dict[Task, tuple[str, str]] = {
    "generate": (
        "a model that generates text",
        "/generate, /v1/completions or /v1/chat/completions",
    ),
    "classify": ("a classifier", "/classify or /predict"),
    "tag": ("a classifier of tokens", "/classify or /predict"),
    "rerank": ("a reranker", "/rerank, /score, /classify or /predict"),
    "embed": ("an embedding model", "/v1/embeddings or /embed"),
    "extract": ("a model that finds answers in a text", "/ with a question and a context"),
    "transcribe": ("a model of speech", "/v1/audio/transcriptions"),
}
"""What each is called, and its routes."""


@dataclass(frozen=True, kw_only=True)
class HeadRow:
    ids: list[int]
    task: Pooling[Any]
    counted_tokens: int
    """With any padding at its end, which is not read."""
    token_types: list[int] | None = None
    images: ProcessedImages | None = None


def head_for(
    spec: RowSpec, loaded: LoadedAdapter, default_task: Task, most_rows: int
) -> Head | None:
    """None if the row generates. Raises RequestError if the adapter cannot do what is asked."""
    head = loaded.head
    wanted = spec.task
    if wanted == "either" or wanted == "pool":
        wanted = "generate" if default_task == "generate" else loaded.task
    if wanted == "generate" and spec.task == "pool":
        message = f"inputs: a request that generates may have {most_rows} of them."
        raise RequestError(message, field="inputs")
    if wanted == loaded.task:
        return head
    if isinstance(head, Classifier):
        has_one_score = len(head.labels) == 1 and head.task != "tag"
        is_served = wanted == "classify" or (wanted == "rerank" and has_one_score)
        if is_served and head.task != "extract":
            return head
    if wanted == "rerank" and not head and head_inputs.asks_about_documents(loaded.text_config):
        yes, no = loaded.text_config.vocabulary.tokenizer.convert_tokens_to_ids(["yes", "no"])
        if yes is not None and no is not None and yes != no:
            return token_scorer(yes, no, InputRules(cuts=True, as_chat=True))
    kind, routes = KINDS[loaded.task]
    cause = f"is not {KINDS[wanted][0]}, but {kind}"
    if wanted == "generate":
        cause = f"is {kind}, and cannot generate text"
    raise RequestError(f"{loaded.name!r} {cause}. Use POST {routes}.", field="model")


class HeadRows:
    def __init__(self, settings: Settings, default_task: Task) -> None:
        bare = {"prompt_template": None, "text_as_chat": False, "system_prompt": None}
        uncut = settings.model_copy(update={"max_input_tokens": None})  # `cut` applies that
        untemplated = uncut.model_copy(update=bare)
        # Where `model` generates, the templates were written for the adapters that do.
        self.prompts = PromptEncoder(
            untemplated if default_task == "generate" else uncut, expects_answer=False
        )
        self._chats = PromptEncoder(untemplated)
        self._settings = settings

    def make(self, spec: RowSpec, loaded: LoadedAdapter, head: Head) -> HeadRow:
        options = spec.options
        prompt = self._as_pair(spec.prompt)
        if isinstance(prompt, Audio):
            raise RequestError("inputs: this model takes no audio.", field="inputs")
        cut = self.cut(options, loaded, head)
        images = None
        if head.task == "tag" and not isinstance(prompt, str):
            raise RequestError("inputs: a classifier of tokens takes a text.", field="inputs")
        if isinstance(prompt, list) and head.task == "embed":
            _refuse_foreign_ids(prompt, options, loaded)
        if isinstance(prompt, Chat) and spec.task in ("either", "pool"):  # judged, not continued
            prompt = replace(prompt, add_generation_prompt=False, continue_final_message=False)
        is_templated = head.task == "classify" and not (head.rules or isinstance(prompt, Pair))
        if isinstance(prompt, Chat | list) or is_templated:
            whole = self._encode_whole(prompt, options, loaded, head, cut)
            encoded = HeadInput(ids=whole.ids)
            images = whole.images
        else:
            encoded = self._encode(prompt, options, loaded, head, cut)
        if len(encoded.ids) > cut.length:
            if head.task == "tag" and cut.keeps_end:
                message = "truncate: only the end of this text can be cut."
                raise RequestError(message, field="truncate")
            raise too_long(len(encoded.ids), cut.length)
        ids = encoded.ids
        while isinstance(head, Classifier) and len(ids) > 1 and ids[-1] == head.pad_id:
            ids = ids[:-1]
        return HeadRow(
            ids=ids,
            task=_task(prompt, encoded, options, loaded, head),
            counted_tokens=len(encoded.ids),
            token_types=encoded.token_types,
            images=images,
        )

    def _as_pair(self, prompt: Prompt) -> Prompt:
        """The pipeline's way to write one, unless those are the prompt template's fields."""
        if not isinstance(prompt, dict) or prompt.keys() == set(self.prompts.fields):
            return prompt
        if prompt.keys() == {"text", "text_pair"}:
            return Pair(prompt["text"], prompt["text_pair"])
        return prompt["text"] if prompt.keys() == {"text"} else prompt

    def _encode_whole(
        self, prompt: Prompt, options: Options, loaded: LoadedAdapter, head: Head, cut: Cut
    ) -> EncodedPrompt:
        """Encode it as the prompt of a row that generates."""
        rules = head.rules or InputRules()
        if isinstance(prompt, Chat) and rules.as_chat:
            system = head_inputs.chosen_prompt(rules, options)
            by_rules = head_inputs.chat_by_rules(prompt.messages, system, rules)
            prompt = replace(by_rules, processor_arguments=prompt.processor_arguments)
        elif head_inputs.chosen_prompt(replace(rules, default_prompt=None), options):
            message = "A prompt can go only before a text, on a model that was saved with prompts."
            raise RequestError(message, field="prompt_name")
        limit = cut.length if cut.is_allowed else None
        length = Length(cut.length, longest=limit, keeps_end=cut.keeps_end)
        with_special = options.add_special_tokens is not False
        return self.prompts.encode(prompt, loaded.text_config, length, with_special)

    def _encode(
        self,
        given: str | dict[str, str] | Pair,
        options: Options,
        loaded: LoadedAdapter,
        head: Head,
        cut: Cut,
    ) -> HeadInput:
        rules = head.rules or InputRules()
        config = loaded.text_config
        if isinstance(given, dict) or (isinstance(given, str) and head.task != "tag"):
            given = self.prompts.filled(given)
        if isinstance(given, Pair) and options.max_tokens_per_doc:
            document = head_inputs.first_tokens(given.second, options.max_tokens_per_doc, config)
            given = Pair(given.first, document)
        prompt = head_inputs.chosen_prompt(rules, options)
        if rules.as_chat:
            return head_inputs.encode_as_chat(given, prompt, rules, config, cut, self._chats)
        with_special = options.add_special_tokens is not False
        return head_inputs.encode_plainly(given, prompt, rules, config, cut, with_special)

    def cut(self, options: Options, loaded: LoadedAdapter, head: Head) -> Cut:
        """The request decides whether to cut, then the settings, then the model's own files."""
        tokenizer = loaded.text_config.vocabulary.tokenizer
        settings = self._settings
        lengths = [loaded.context_length, options.truncate, settings.max_input_tokens]
        if head.rules:
            of_its_role = head.rules.lengths.get(head_inputs.role_of(options) or "")
            lengths.append(of_its_role or head.rules.max_length or tokenizer.model_max_length)

        is_allowed = bool(settings.max_input_tokens or (head.rules and head.rules.cuts))
        strategy: Truncation = "longest_first"
        if options.truncation == "do_not_truncate":
            is_allowed = False
        elif options.truncation:
            is_allowed = True
            strategy = options.truncation
            lengths.append(options.max_length)
        if options.truncate or options.max_tokens_per_doc:
            is_allowed = True

        keeps_end = tokenizer.truncation_side == "left"
        if "truncation_side" in settings.model_fields_set:
            keeps_end = settings.truncation_side == "left"
        if options.keep_end is not None:
            keeps_end = options.keep_end
        if head.task == "tag" and keeps_end:  # entities are found by their offsets
            is_allowed = False
        length = int(min(filter(None, lengths)))
        return Cut(length=length, is_allowed=is_allowed, keeps_end=keeps_end, strategy=strategy)


def _refuse_foreign_ids(ids: list[int], options: Options, loaded: LoadedAdapter) -> None:
    """LangChain sends OpenAI's ids by default, which a large vocabulary would take for its own."""
    before, after = added_around(loaded.text_config)
    is_framed = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
    if options.add_special_tokens is False or (is_framed and (before or after)):
        return
    raise RequestError(
        "input: these token ids may be another tokenizer's, and would give a vector of noise. "
        "Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If "
        "they are this model's own ids, send add_special_tokens: false.",
        field="input",
    )


def _task(
    prompt: Prompt, encoded: HeadInput, options: Options, loaded: LoadedAdapter, head: Head
) -> Pooling[Any]:
    if isinstance(head, Embedder):
        # Cutting a vector of length 1 shortens it, and OpenAI's clients count on that length.
        stays_normal = head.normalizes and options.dimensions and options.normalize is None
        return Embed(
            head=head,
            prompt_tokens=encoded.prompt_tokens,
            dimensions=options.dimensions,
            normalizes=bool(options.normalize or stays_normal),
        )
    if head.task == "tag":
        finder = entity_finder(str(prompt), encoded, head.labels, loaded.text_config, options)
        return Tag(head=head, find_entities=finder)
    return Classify(head=replace(head, activation=options.function_to_apply or head.activation))
