"""The private parts of transformers, and of its `kernels` package."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils


def set_attention(config: Any, name: str) -> None:
    """The public setter would also check the model's class, and change its other configs."""
    config._attn_implementation = name


def uses_the_attention_interface(model: Any) -> bool:
    """Whether its class can be given another attention function."""
    return bool(model._supports_attention_backend or model._can_set_attn_implementation())


def takes_logits_to_keep(model: Any) -> bool:
    return bool(model._supports_logits_to_keep())


def ignored_tensor_patterns(model: Any) -> Sequence[str]:
    return model._keys_to_ignore_on_load_unexpected or ()


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    gate: Callable[[Tensor], Tensor] = experts._apply_gate if experts.has_gate else experts.act_fn
    return gate


def norm_after_experts(experts: Any, out: Tensor, chosen: Tensor) -> Tensor:
    normed: Tensor = experts._apply_post_expert_norm(out, chosen)
    return normed


def functions_of(mixer: Any) -> dict[str, Any]:
    """Those that a recurrent layer calls, by name. They may be replaced."""
    functions: dict[str, Any] = mixer._kernel_funcs
    return functions


def image_token_counts(processor: Any, sizes: Sequence[Sequence[int]], **options: Any) -> list[int]:
    return list(processor._get_num_multimodal_tokens(image_sizes=sizes, **options).num_image_tokens)


def entity_grouper(tokenizer: Any, labels: Sequence[str]) -> Callable[..., list[dict[str, Any]]]:
    """The last stage of the token classification pipeline, with no model behind it."""
    # Importing the pipelines takes a second, which only a model that tags should pay.
    from transformers.pipelines import token_classification as library

    pipeline = object.__new__(library.TokenClassificationPipeline)
    pipeline.tokenizer = tokenizer
    pipeline.model = SimpleNamespace(config=SimpleNamespace(id2label=dict(enumerate(labels))))
    return lambda outputs, strategy, ignored: pipeline.postprocess(
        outputs, library.AggregationStrategy(strategy), ignored
    )


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """`from_pretrained` then reads nothing ahead, maps no file, and reserves no room on a card."""

    def unmapped(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch.object(modeling_utils, "safe_open", unmapped),
        patch.object(modeling_utils, "caching_allocator_warmup", lambda *_: None),
    ):
        yield


def mark_as_loaded(parameter: Any) -> None:
    """Or `from_pretrained` would fill it with random values."""
    parameter._is_hf_initialized = True


def whisper_words(tokenizer: Any, tokens: list[int], language: str) -> list[tuple[str, list[int]]]:
    """Each word with its punctuation, and the places of its tokens."""
    from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

    words, _, places = _combine_tokens_into_words(tokenizer, tokens, language)
    return list(zip(words, places, strict=True))


def without_overlaps(entities: list[Any]) -> list[Any]:
    """As the token classification pipeline joins the windows of a long text."""
    from transformers.pipelines.token_classification import TokenClassificationPipeline

    return list(TokenClassificationPipeline.aggregate_overlapping_entities(None, entities))
