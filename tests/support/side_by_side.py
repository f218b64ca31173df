"""Several configs in one Serve replica, each under its own path, so that torch is imported once.

Each has the Ingress and Model that `serve_app.build` makes, joined by Serve's local testing mode.
"""

from fastapi import FastAPI
from ray import serve

import serve_app


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress()
class SideBySide:
    async def __init__(self, configs):
        self.routes = FastAPI()
        self.routes.get("/health")(lambda: {})
        for name, args in configs.items():
            ingress = serve.run(serve_app.build(args), name=name, _local_testing_mode=True)
            asked = ingress.options(method_name="__serve_build_asgi_app__").remote()
            self.routes.mount(f"/{name}", await asked)

    def __serve_build_asgi_app__(self):
        return self.routes


def build(configs):
    return SideBySide.bind(configs)
