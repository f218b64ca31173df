"""How a request becomes tokens, and how its answer is read."""

import re
from typing import Literal

from pydantic import (
    field_validator,
)

from serve_app import constraints as c
from serve_app.settings.values import Section

TEMPLATE_FIELD = r"\{([A-Za-z_]\w*)\}"


class GenerationDefaults(Section):
    max_new_tokens: c.Positive | None = None
    """Most tokens in an answer. Unset everywhere, it is 128, but a chat on `/v1` runs until it
    ends or the context is full, and `/v1/completions` makes 16."""
    max_length: c.Positive | None = None
    """Most tokens in prompt and answer together; `max_new_tokens` wins over it."""
    min_new_tokens: c.Count | None = None
    """EOS is held back until the answer is this long."""
    do_sample: bool | None = None
    """Sample, or take the likeliest token."""
    temperature: c.Temperature | None = None
    """0 is greedy."""
    top_k: c.TopK | None = None
    """0 or -1 turns the filter off."""
    top_p: c.Mass | None = None
    """1 turns the filter off."""
    typical_p: c.Mass | None = None
    """1 turns the filter off."""
    min_p: c.Probability | None = None
    """0 turns the filter off."""
    repetition_penalty: c.RepetitionPenalty | None = None
    """As in transformers: covers prompt and answer."""
    frequency_penalty: c.Penalty | None = None
    """As in OpenAI's API: covers the answer."""
    presence_penalty: c.Penalty | None = None
    """As in OpenAI's API: covers the answer."""
    no_repeat_ngram_size: c.Count | None = None
    """No run of this many tokens occurs twice."""
    num_beams: c.Beams | None = None
    """Above 1, answers are found by beam search."""
    length_penalty: c.LengthPenalty | None = None
    """A beam's score is its log probability over its length to this power. Unset, it is 1."""
    early_stopping: c.EarlyStopping | None = None
    """True ends the search once `num_beams` answers have ended."""
    stop: c.Stops | None = None
    """Strings that end the answer."""
    seed: c.Seed | None = None
    """Makes sampling repeatable."""
    skip_special_tokens: bool | None = None
    """Unset, only control tokens are hidden. True hides every special token, and false only the
    EOS that ends the answer."""
    language: str | None = None
    """The language of speech, such as `de`. Unset everywhere, it is detected."""
    return_full_text: bool | None = None
    """Put the prompt in front of the answer, on the native routes."""


class TextSettings(Section):
    """How a request becomes tokens, and how its answer is read."""

    prompt_template: str | None = None
    """Wraps text prompts. `{inputs}` is the text; with several `{fields}`, `inputs` is an object.
    Other braces are plain text."""
    max_input_tokens: c.Positive | None = None
    """Cuts longer prompts to this. The template is kept whole; a chat loses its start."""
    truncation_side: Literal["right", "left"] = "right"
    """The end of the user's text that `max_input_tokens` cuts off."""
    text_as_chat: bool = False
    """Treat a text prompt as a user's chat message."""
    system_prompt: str | None = None
    """Opens every chat that has no system message."""
    chat_template: str | None = None
    """A Jinja chat template, or the file that holds one. It overrides the model's."""
    tool_format: Literal["hermes", "qwen_xml", "llama3", "mistral"] | None = None
    """How tool calls are written. It overrules the tokenizer and the chat template."""
    reasoning_tags: tuple[c.StopString, c.StopString] | None = None
    """What opens and closes reasoning, likewise. For example, `["<think>", "</think>"]`."""
    allow_control_tokens: bool = False
    """Lets a template's control tokens act as such when a message or a field spells them."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """`processed` gives an answer's log probabilities after penalties, temperature and filters,
    which is what RL trainers expect."""
    generation: GenerationDefaults = GenerationDefaults()

    @field_validator("prompt_template")
    @classmethod
    def _has_a_field(cls, template: str) -> str:
        if not re.search(TEMPLATE_FIELD, template):
            raise ValueError("it has no field, so it would drop the user's text; add {inputs}")
        return template
