"""Keep the text of every system message, for templates that take only one, at the start."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from serve_app.messages import parts_of, text_part

Messages = list[Mapping[str, Any]]

_GAP = "\n\n"


def merge_leading(messages: Messages) -> Messages:
    """Make one message of the system messages that open the chat."""
    leading = _leading(messages)
    if len(leading) < 2:
        return messages
    return [_joined(leading, "system"), *messages[len(leading) :]]


def fold_into_user_turns(messages: Messages) -> Messages:
    """Give each later system message to the user's turn beside it, so that roles alternate."""
    folded = _leading(messages)
    follows_a_system_message = False
    for message in messages[len(folded) :]:
        is_system = message["role"] == "system"
        joins = is_system or (message["role"] == "user" and follows_a_system_message)
        if joins and folded[-1]["role"] == "user":
            folded[-1] = _joined([folded[-1], message], "user")
        elif is_system:
            folded.append({**message, "role": "user"})
        else:
            folded.append(message)
        follows_a_system_message = is_system
    return folded


def _leading(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _joined(messages: Sequence[Mapping[str, Any]], role: str) -> dict[str, Any]:
    """A blank line stands between their texts."""
    parts = parts_of(messages[0]["content"])
    for message in messages[1:]:
        following = parts_of(message["content"])
        if parts and following and parts[-1]["type"] == following[0]["type"] == "text":
            first = following.pop(0)
            parts[-1] = first | parts[-1] | text_part(parts[-1]["text"] + _GAP + first["text"])
        parts += following
    keys = {key: value for message in messages for key, value in message.items()}
    return keys | {"role": role, "content": parts}
