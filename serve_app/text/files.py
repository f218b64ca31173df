"""Load what turns text into tokens and says when to stop: tokenizer, templates, EOS ids."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from serve_app.base.load import explaining_errors
from serve_app.files.sources import optional_json


def load_tokenizer(
    folder: Path, model_config: PreTrainedConfig, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    with explaining_errors(folder):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=model_config, trust_remote_code=trust_remote_code
        )
    # Training leaves its padding and truncation in tokenizer.json. The first call clears them,
    # and must not race with a call in another thread.
    tokenizer("")
    return tokenizer


def saved_chat_template(folder: Path) -> str | None:
    """A chat template that was saved without the rest of a tokenizer."""
    file = folder / "chat_template.jinja"
    if file.is_file():
        return file.read_text(encoding="utf-8-sig")
    for name in ("tokenizer_config.json", "chat_template.json"):  # the second is a processor's
        template = optional_json(folder / name).get("chat_template")
        if isinstance(template, str):
            return template
    return None


def processors_chat_template(folder: Path) -> str | None:
    """Older folders keep the one that knows images apart from the tokenizer's."""
    template: str | None = optional_json(folder / "chat_template.json").get("chat_template")
    return None if (folder / "chat_template.jinja").is_file() else template


def saved_eos_ids(folder: Path, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Every EOS id that the config files in `folder` name."""
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids |= as_id_set(optional_json(folder / name).get("eos_token_id"))
    token = optional_json(folder / "tokenizer_config.json").get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if isinstance(text, str):
        token_id = tokenizer.convert_tokens_to_ids(text) or 0
        if tokenizer.convert_ids_to_tokens(token_id) == text:  # and not the unknown token
            ids |= as_id_set(token_id)
    return ids


def as_id_set(ids: object) -> set[int]:
    given = ids if isinstance(ids, list) else [ids]
    return {i for i in given if isinstance(i, int) and i >= 0}
