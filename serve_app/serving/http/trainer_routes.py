"""The routes that change what is served: loads, aliases and pauses."""

from typing import Any

from fastapi import APIRouter, Request, Response

from serve_app.errors import Fault, RequestError
from serve_app.messages import Load
from serve_app.protocols import training
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.http.openapi import documented
from serve_app.serving.http.responses import deadline, json_response
from serve_app.serving.http.server import Server, read_payload
from serve_app.serving.pauses import Pauses


def trainer_routes(server: Server) -> APIRouter:
    routes = APIRouter()
    settings = server.settings

    def if_turned_on() -> Pauses:
        """Without `load_roots`, no client may change what the others get."""
        if server.pauses is None:
            message = "This route is off. Set `load_roots` on the server to turn it on."
            raise RequestError(message, Fault.FORBIDDEN)
        return server.pauses

    def loading(prefix: str, replaces_by_default: bool) -> None:
        @routes.post(f"{prefix}/load_lora_adapter", **documented(OPENAI, str, training.LoadRequest))
        async def load_adapter(request: Request) -> Response:
            """Once it returns, every replica answers that name with these weights."""
            if_turned_on()
            body = training.LoadRequest.parse(await read_payload(request, settings), settings)
            replaces = replaces_by_default if body.load_inplace is None else body.load_inplace
            load = Load(body.lora_name, body.lora_path, replaces)
            version = await server.ask("changes.load", load)
            message = f"Success: the adapter {load.name!r} is loaded."
            return json_response(message, headers={"x-adapter-version": version})

        described = documented(OPENAI, str, training.UnloadRequest)

        @routes.post(f"{prefix}/unload_lora_adapter", **described)
        async def unload_adapter(request: Request) -> Response:
            """Stop serving that name. Its rows that are running finish."""
            if_turned_on()
            body = training.UnloadRequest.parse(await read_payload(request, settings), settings)
            await server.ask("changes.unload", body.lora_name)
            return json_response(f"Success: the adapter {body.lora_name!r} is unloaded.")

    loading("/v1", replaces_by_default=False)
    loading("", replaces_by_default=True)

    @routes.put("/v1/aliases/{name:path}", **documented(OPENAI, str, training.AliasRequest))
    async def set_alias(name: str, request: Request) -> Response:
        """Once it returns, every replica splits that name's requests by these weights."""
        if_turned_on()
        body = training.AliasRequest.parse(await read_payload(request, settings), settings)
        await server.ask("changes.set_alias", name, body.weights_for(name))
        return json_response(f"Success: the alias {name!r} is set.")

    @routes.delete("/v1/aliases/{name:path}", **documented(OPENAI, str))
    async def delete_alias(name: str) -> Response:
        """If the config has an alias of that name, it holds again."""
        if_turned_on()
        await server.ask("changes.delete_alias", name)
        return json_response(f"Success: the alias {name!r} is deleted.")

    @routes.get("/server_info", **documented(NATIVE, dict[str, Any]))
    async def server_info() -> Response:
        config = training.vllm_config(await server.ask("info"), settings)
        return json_response({"vllm_config": config})

    @routes.post("/pause", **documented(NATIVE, dict[str, str]))
    async def pause(mode: str = "keep") -> Response:
        """New requests wait. Running ones finish, and the mode `wait` returns only then."""
        if mode not in ("keep", "wait"):
            raise RequestError("mode: it may be keep or wait. Nothing is aborted.", field="mode")
        pauses = if_turned_on()
        await pauses.pause()
        if mode == "wait":
            async with deadline(settings.limits.deadline_s):
                await pauses.wait_until_idle()
        return json_response({"status": "paused"})

    @routes.post("/resume", **documented(NATIVE, dict[str, str]))
    async def resume() -> Response:
        await if_turned_on().resume()
        return json_response({"status": "resumed"})

    return routes
