"""The routes with which an RL trainer changes what is served."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from serve_app.errors import RequestError
from serve_app.messages import Load
from serve_app.protocols import training
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.http.openapi import documented
from serve_app.serving.http.responses import deadline, json_response
from serve_app.serving.http.server import Server, ask, read_payload


def trainer_routes(server: Server) -> APIRouter:
    routes = APIRouter()
    settings = server.settings
    controls = server.controls

    def loading(prefix: Literal["/v1", ""]) -> None:
        @routes.post(f"{prefix}/load_lora_adapter", **documented(OPENAI, str, training.LoadRequest))
        async def load_adapter(request: Request) -> Response:
            """Once it returns, every replica answers that name with these weights."""
            controls.require_load_roots()
            body = training.LoadRequest.parse(await read_payload(request, settings), settings)
            replaces = not prefix if body.load_inplace is None else body.load_inplace
            load = Load(body.lora_name, body.lora_path, replaces)
            version = await ask(server, "load_adapter", load)
            controls.announce(load.name)
            message = f"Success: the adapter {load.name!r} is loaded."
            return json_response(message, headers={"x-adapter-version": version})

        described = documented(OPENAI, str, training.UnloadRequest)

        @routes.post(f"{prefix}/unload_lora_adapter", **described)
        async def unload_adapter(request: Request) -> Response:
            """Its rows that are running finish."""
            controls.require_load_roots()
            name = training.UnloadRequest.parse(
                await read_payload(request, settings), settings
            ).lora_name
            await ask(server, "unload_adapter", name)
            controls.announce(name)
            return json_response(f"Success: the adapter {name!r} is unloaded.")

    loading("/v1")
    loading("")

    @routes.get("/server_info", **documented(NATIVE, dict[str, Any]))
    async def server_info() -> Response:
        config = training.vllm_config(await ask(server, "info"), settings)
        return json_response({"vllm_config": config})

    @routes.post("/pause", **documented(NATIVE, dict[str, str]))
    async def pause(mode: str = "keep") -> Response:
        """New requests wait. Running ones finish, and the mode `wait` returns only then."""
        if mode not in ("keep", "wait"):
            raise RequestError("mode: it may be keep or wait. Nothing is aborted.", field="mode")
        await controls.require_load_roots().set_paused(True)
        if mode == "wait":
            async with deadline(settings.limits.deadline_s):
                await controls.wait_until_idle()
        return json_response({"status": "paused"})

    @routes.post("/resume", **documented(NATIVE, dict[str, str]))
    async def resume() -> Response:
        await controls.require_load_roots().set_paused(False)
        return json_response({"status": "resumed"})

    return routes
