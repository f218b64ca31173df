"""The routes that change what is served: loads, aliases and pauses."""

from fastapi import APIRouter, Depends, Request, Response

from serve_app.errors import Fault, RequestError
from serve_app.messages import Load
from serve_app.protocols import training
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.base import Base
from serve_app.serving.http.openapi import documented
from serve_app.serving.http.responses import deadline, json_response
from serve_app.serving.http.server import Server, key_of, read_payload
from serve_app.serving.keys import Key
from serve_app.serving.pauses import Pauses

_OFF = "This route is off. Set `load_roots`, or a key with `admin`, under the server's `args`."


def trainer_routes(server: Server) -> APIRouter:
    settings = server.settings

    async def for_admins(request: Request) -> None:
        """By default, no client may change what the others get."""
        if not any(base.pauses for base in server.bases.all):
            raise RequestError(_OFF, Fault.FORBIDDEN)
        if not key_of(request).is_admin:
            raise RequestError("Only a key with `admin` may use this route.", Fault.FORBIDDEN)

    routes = APIRouter(dependencies=[Depends(for_admins)])

    async def base_of(request: Request, *names: str) -> Base:
        in_the_url = request.query_params.get("model")
        base = await server.bases.named(key_of(request), in_the_url, *names, may_be_new=True)
        if base.pauses is None:
            raise RequestError(_OFF, Fault.FORBIDDEN)
        return base

    async def pauses_of(key: Key, model: str | None) -> list[Pauses]:
        bases = [await server.bases.named(key, model)] if model else server.bases.seen_by(key)
        found = [base.pauses for base in bases if base.pauses]
        if not found:
            raise RequestError(_OFF, Fault.FORBIDDEN)
        return found

    def loading(prefix: str, replaces_by_default: bool) -> None:
        @routes.post(f"{prefix}/load_lora_adapter", **documented(OPENAI, str, training.LoadRequest))
        async def load_adapter(request: Request) -> Response:
            """Once it returns, every replica answers that name with these weights."""
            body = training.LoadRequest.parse(await read_payload(request, settings), settings)
            key = key_of(request)
            base = await base_of(request, body.lora_name)
            replaces = replaces_by_default if body.load_inplace is None else body.load_inplace
            load = Load(base.own_name(body.lora_name), body.lora_path, replaces)
            version = await base.ask(key, "changes.load", load)
            message = f"Success: the adapter {body.lora_name!r} is loaded."
            return json_response(message, headers={"x-adapter-version": version})

        described = documented(OPENAI, str, training.UnloadRequest)

        @routes.post(f"{prefix}/unload_lora_adapter", **described)
        async def unload_adapter(request: Request) -> Response:
            """Stop serving that name. Its rows that are running finish."""
            body = training.UnloadRequest.parse(await read_payload(request, settings), settings)
            key = key_of(request)
            base = await base_of(request, body.lora_name)
            await base.ask(key, "changes.unload", base.own_name(body.lora_name))
            return json_response(f"Success: the adapter {body.lora_name!r} is unloaded.")

    loading("/v1", replaces_by_default=False)
    loading("", replaces_by_default=True)

    @routes.put("/v1/aliases/{name:path}", **documented(OPENAI, str, training.AliasRequest))
    async def set_alias(name: str, request: Request) -> Response:
        """Once it returns, every replica splits that name's requests by these weights."""
        body = training.AliasRequest.parse(await read_payload(request, settings), settings)
        key = key_of(request)
        base = await base_of(request, *body.adapters, name)
        alias = base.own_name(name) if base.name else name
        weights = {base.own_name(side): each for side, each in body.weights_for(alias).items()}
        await base.ask(key, "changes.set_alias", alias, weights)
        return json_response(f"Success: the alias {name!r} is set.")

    @routes.delete("/v1/aliases/{name:path}", **documented(OPENAI, str))
    async def delete_alias(name: str, request: Request) -> Response:
        """If the config has an alias of that name, it holds again."""
        key = key_of(request)
        base = await base_of(request, name)
        await base.ask(key, "changes.delete_alias", base.own_name(name) if base.name else name)
        return json_response(f"Success: the alias {name!r} is deleted.")

    @routes.post("/pause", **documented(NATIVE, dict[str, str]))
    async def pause(request: Request, mode: str = "keep", model: str | None = None) -> Response:
        """New requests wait. Running ones finish, and the mode `wait` returns only then."""
        if mode not in ("keep", "wait"):
            raise RequestError("mode: it may be keep or wait. Nothing is aborted.", field="mode")
        paused = await pauses_of(key_of(request), model)
        for each in paused:
            await each.pause()
        if mode == "wait":
            async with deadline(settings.limits.deadline_s):
                for each in paused:
                    await each.wait_until_idle()
        return json_response({"status": "paused"})

    @routes.post("/resume", **documented(NATIVE, dict[str, str]))
    async def resume(request: Request, model: str | None = None) -> Response:
        for each in await pauses_of(key_of(request), model):
            await each.resume()
        return json_response({"status": "resumed"})

    return routes
