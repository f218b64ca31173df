"""Use any adapter's tokenizer, without running the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from serve_app.errors import RequestError
from serve_app.messages import Prompt, Request, Tokenized, TokenizerInfo
from serve_app.runtime.catalog.names import Catalog
from serve_app.runtime.loaders import LoadedAdapter
from serve_app.text.prompts import PromptEncoder, encode_text


class Tokenizers:
    def __init__(self, catalog: Catalog, prompts: PromptEncoder) -> None:
        self._catalog, self._prompts = catalog, prompts

    def encode(self, prompt: Prompt, adapter: str | None) -> list[int]:
        """Text is encoded as it is given, without the prompt template."""
        with self._using(adapter) as loaded:
            if isinstance(prompt, str):
                return encode_text(prompt, loaded.text_config)
            return self._prompts.encode(prompt, loaded.text_config).ids

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> Tokenized:
        with self._using(request.adapter) as loaded:
            text_config, spans = loaded.text_config, []
            if isinstance(request.prompt, str):
                ids = encode_text(request.prompt, text_config, add_special_tokens)
                encoded = text_config.vocabulary.tokenizer(
                    request.prompt,
                    add_special_tokens=add_special_tokens,
                    return_offsets_mapping=True,
                    verbose=False,
                )
                spans = encoded.get("offset_mapping", [])
                if add_special_tokens and text_config.appends_eos:
                    spans = spans[:-1]
                spans = spans[-len(ids) :]
            else:
                ids = self._prompts.encode(request.prompt, text_config).ids
            tokens = [text_config.vocabulary.token(i) for i in ids]
            return Tokenized(tokens, spans or [(0, 0)] * len(ids), loaded.context_length)

    def detokenize(self, ids: Sequence[int], adapter: str | None) -> str:
        with self._using(adapter) as loaded:
            vocabulary = loaded.text_config.vocabulary
            if (largest := max(ids, default=0)) >= loaded.adapter.vocabulary_size:
                raise RequestError(f"tokens: {largest} is not a token id.", field="tokens")
            return vocabulary.decode(ids, keep=vocabulary.special_ids)

    def info(self, adapter: str | None) -> TokenizerInfo:
        with self._using(adapter) as loaded:
            tokenizer = loaded.text_config.vocabulary.tokenizer
            template = loaded.text_config.chat_template
            special = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
            return TokenizerInfo(*special, template.default if template else None)

    @contextmanager
    def _using(self, adapter: str | None) -> Iterator[LoadedAdapter]:
        loaded = self._catalog.acquire(adapter)
        try:
            yield loaded
        finally:
            self._catalog.release(loaded)
