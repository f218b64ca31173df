"""The routes that run no rows: the tokenizer's, the list of models, and `/info`."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from serve_app.files.image_urls import with_images_fetched
from serve_app.info import TokenizerInfo
from serve_app.messages import RowSpec
from serve_app.protocols import lookups, model_cards
from serve_app.protocols.anthropic import ANTHROPIC, MessagesExchange, MessagesRequest
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.protocols.training import vllm_config
from serve_app.serving.base import Base
from serve_app.serving.http.openapi import documented
from serve_app.serving.http.responses import json_response
from serve_app.serving.http.server import Server, key_of, read_for_a_base
from serve_app.serving.keys import Key


def lookup_routes(server: Server) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())
    tokens = list[lookups.TokenSpan] | lookups.TokenCount

    @routes.post("/tokenize", **documented(NATIVE, tokens, lookups.TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        payload, base = await read_for_a_base(server, request)
        exchange = lookups.TokenizeExchange(payload, base.settings)
        result = await _tokenized(base, key_of(request), exchange.row, exchange.add_special_tokens)
        return json_response(exchange.reply(result))

    counting = documented(ANTHROPIC, dict[str, int], MessagesRequest)

    @routes.post("/v1/messages/count_tokens", **counting)
    async def count_tokens(request: Request) -> Response:
        payload, base = await read_for_a_base(server, request)
        [row] = MessagesExchange(payload, base.settings).requests
        result = await _tokenized(base, key_of(request), row, False)
        return json_response({"input_tokens": len(result.tokens)})

    @routes.post(
        "/detokenize", **documented(NATIVE, lookups.Detokenized, lookups.DetokenizeRequest)
    )
    async def detokenize(request: Request) -> Response:
        payload, base = await read_for_a_base(server, request)
        body = lookups.DetokenizeRequest.parse(payload, base.settings)
        key = key_of(request)
        named = (base.own_name(body.model), key.access(base.name))
        text = await base.ask(key, "tokenizers.detokenize", body.tokens, *named)
        return json_response({"prompt": text})

    @routes.get("/tokenizer_info", **documented(NATIVE, TokenizerInfo))
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        key = key_of(request)
        base = await server.bases.named(key, model)
        found = await base.ask(key, "tokenizers.info", base.own_name(model), key.access(base.name))
        return json_response(asdict(found))

    async def cards_of(base: Base, key: Key) -> list[model_cards.ModelCard]:
        """Of several bases none is woken, and none is waited for."""
        access = key.access(base.name)
        info = await (base.info_if_awake(key) if base.name else base.info(key))
        if info:
            return model_cards.cards(info, access, started)
        return model_cards.bare_cards(await asyncio.to_thread(base.names, key), access, started)

    @routes.get("/v1/models/{name:path}", **documented(OPENAI, model_cards.ModelCard))
    async def one_model(request: Request, name: str) -> Response:
        key = key_of(request)
        base = await server.bases.named(key, name)
        own_name = base.own_name(name)
        card = model_cards.card_named(await cards_of(base, key), own_name, key.access(base.name))
        is_awake = card["max_model_len"] is not None
        if is_awake and not (card["version"] or card["alias_of"] is not None):
            card["version"] = await base.ask(key, "catalog.content_version", own_name)
        return json_response(card)

    @routes.get("/v1/models", **documented(OPENAI, model_cards.ModelList))
    async def models(request: Request) -> Response:
        key = key_of(request)
        lists = await asyncio.gather(*(cards_of(base, key) for base in server.bases.seen_by(key)))
        return json_response({"object": "list", "data": [card for each in lists for card in each]})

    @routes.get("/info", **documented(NATIVE, lookups.Info))
    async def info(request: Request, model: str | None = None) -> Response:
        """Of several bases, `model` says which is meant."""
        key = key_of(request)
        base = await server.bases.named(key, model)
        state = (base.name or None, base.queue.rows, base.is_paused)
        return json_response(
            asdict(lookups.server_info(await base.info(key), base.settings, *state))
        )

    @routes.get("/server_info", **documented(NATIVE, dict[str, Any]))
    async def server_info(request: Request, model: str | None = None) -> Response:
        key = key_of(request)
        base = await server.bases.named(key, model)
        return json_response({"vllm_config": vllm_config(await base.info(key), base.settings)})

    return routes


async def _tokenized(base: Base, key: Key, row: RowSpec, with_special: bool) -> Any:
    [row] = await with_images_fetched([base.addressed(row, key)], base.settings)
    return await base.ask(key, "tokenizers.tokenize", row, with_special)
