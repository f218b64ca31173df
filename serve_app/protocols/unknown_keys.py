"""Say why a request's key is refused, and what to send in its place."""

import difflib
import re
from collections.abc import Collection

_INSTEAD = {
    "/v1/chat/completions": "tools chat_template_kwargs reasoning_effort",
    "tools": "functions",
    "tool_calls": "function_call",
    "num_beams": "use_beam_search beam_size",
    "top_n_tokens": "return_k_alternatives",
    "response_format": "structured_outputs guided_json guided_regex",
    "repetition_penalty": "repeat_penalty",
    "seed": "random_seed",
    "dimensions": "truncate_dim",
    "encoding_format": "embedding_type",
    "prompt, which goes before each text": "instruction instruct",
    "a text for each document": "rank_fields",
    "several shorter texts": "late_chunking",
    "model": "model_id model_name",
    "an `image_url` part for each image": "image images",
    "a system message": "system system_prompt",
    "reasoning_effort": "enable_thinking reasoning thinking",
    "max_tokens": "max_output_tokens max_gen_len max_tokens_to_sample n_predict num_predict",
    "`input` for the whole conversation, since this server stores nothing": (
        "previous_response_id conversation background"
    ),
}
"""Only advice: what to use, for the names that other servers have."""

_NAMES_AN_ADAPTER = re.compile(r"adapter|(?<![a-z])(q?lora|peft)")
_NEAR = 0.85


def why_refused(key: str, parameters: Collection[str], is_known: bool) -> str:
    """What follows the key's name in its refusal. `is_known` keys pass at their neutral values."""
    name = _snake_case(key)
    nearest = difflib.get_close_matches(name, sorted({*parameters, "parameters"}), 1, _NEAR)
    if nearest and not is_known:
        return f"is not a parameter. Did you mean {nearest[0]}?"
    for ours, theirs in _INSTEAD.items():
        if key in theirs.split():
            return f"is not supported. Use {ours}"
    if is_known:
        return "is not supported with this value. Leave it out"
    if _NAMES_AN_ADAPTER.search(name):
        return "is not a parameter. Use adapter_id"
    return "is not supported. Leave it out, or set `unknown_keys: ignore` on the server"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[A-Z]$)|-", "_", name).lower()
