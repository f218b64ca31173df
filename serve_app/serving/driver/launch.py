"""Run the application from this process, on a Ray of its own or on an existing cluster."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray import serve

from serve_app.errors import LoadError, PeftServeError, SettingsError, listed, summary
from serve_app.info import ModelInfo
from serve_app.serving.announcement import url_of
from serve_app.serving.application import build
from serve_app.serving.driver.controller import CONTROLLER_ENVIRONMENT, controller_options
from serve_app.serving.driver.logs import LOGGING, silence_ray
from serve_app.serving.ray_private import serve_client
from serve_app.serving.resources import bases_in, why_not_all_start
from serve_app.serving.wire.link import REPLICA_ERRORS
from serve_app.serving.wire.messages import INGRESS, MODEL, is_model_deployment, model_deployment
from serve_app.settings import Settings

_POLL_S = 0.2
_KILL_WAIT_S = 30
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception): (.*)", re.MULTILINE)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """With no address, start a Ray that serves this machine alone, and end it afterwards."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    options: dict[str, Any] = {} if address else {"include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError) as error:
        raise PeftServeError(f"Ray cannot be reached at {address}. {summary(error)}") from None
    silence_ray()
    try:
        yield
    finally:
        _shut_down()


def _shut_down() -> None:
    """End Ray, and return only once every process that it started is gone."""
    children = psutil.Process(os.getpid()).children(recursive=True)
    # A handle's thread would outlive Ray, and its next report would start a new one.
    with suppress(*REPLICA_ERRORS):
        client = serve_client()
        if client:
            client.shutdown_cached_handles()
    ray.shutdown()
    survivors = psutil.wait_procs(children, timeout=2)[1]
    for child in survivors:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    # A killed process takes a while to free its memory and ports. An orphan may stay a zombie.
    deadline = time.monotonic() + _KILL_WAIT_S
    while any(map(_is_alive, survivors)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@dataclass(frozen=True)
class Deployed:
    name: str
    url: str

    def wait_until_ready(self, give_up: Callable[[], bool]) -> None:
        """Raises at a replica's first failure to start: Serve would go on retrying."""
        while not give_up():
            status = serve.status().applications[self.name]
            messages = [status.message, *(each.message for each in status.deployments.values())]
            causes = _ERROR_LINE.findall("\n".join(messages))
            if causes or status.status == "DEPLOY_FAILED":
                raise LoadError(causes[-1] if causes else " ".join(messages).strip())
            if status.status == "RUNNING":
                return
            time.sleep(_POLL_S)

    def model_info(self, base: str) -> ModelInfo:
        model: Any = serve.get_deployment_handle(model_deployment(base), self.name)
        info: ModelInfo = model.info.remote().result()
        return info

    def refusals(self, timeout_s: float) -> list[str]:
        """Why replicas have refused the latest `user_config`. It waits until all have tried it."""
        causes = []
        for deployment in serve.status().applications[self.name].deployments:
            handle: Any = serve.get_deployment_handle(deployment, self.name)
            first = handle.update_outcome.remote().result(timeout_s=timeout_s)  # it wakes a model
            outcomes = [first, *handle.broadcast("update_outcome").results(timeout_s=timeout_s)]
            where = "" if deployment == MODEL else f"{deployment}: "
            causes += [where + outcome for outcome in outcomes if outcome]
        return list(dict.fromkeys(causes))

    def remove(self, give_up: Callable[[], bool]) -> None:
        """Refuse new requests, and wait for those in flight."""
        # Once the application is deleted, Serve's proxy answers 404. Until then we can say 503.
        while self._rows_in_flight() and not give_up():
            time.sleep(_POLL_S)
        serve.delete(self.name, _blocking=False)
        while self.name in serve.status().applications and not give_up():
            time.sleep(_POLL_S)

    def _rows_in_flight(self) -> int:
        application = serve.status().applications.get(self.name)
        ingress = application.deployments.get(INGRESS) if application else None
        if not (ingress and any(state == "RUNNING" for state in ingress.replica_states)):
            return 0
        with suppress(TimeoutError, *REPLICA_ERRORS):
            handle: Any = serve.get_deployment_handle(INGRESS, self.name)
            return sum(handle.broadcast("drain").results(timeout_s=10))
        return 0


def refuse_what_is_not_here(args: Mapping[str, Any], bases: Mapping[str, Settings]) -> None:
    """A Ray of our own never gains a node, so waiting for one would be waiting for ever."""
    machine = ray.cluster_resources()
    for settings in bases.values():
        for kind, count in {"GPU": settings.num_gpus, "CPU": settings.num_cpus}.items():
            if count != "auto" and count > (present := machine.get(kind, 0)):
                key = f"num_{kind.lower()}s"
                raise SettingsError(f"`{key}` is {count:g}, and this machine has {present:g}.")
    shortage = why_not_all_start(bases, [machine], bases_in(args))
    if shortage:
        raise SettingsError(shortage)


def deploy(args: Mapping[str, Any], host: str, port: int, name: str, prefix: str) -> Deployed:
    if name in serve.status().applications:
        raise PeftServeError(f"The cluster already runs an application named {name!r}. Set --name.")
    if serve_client() is None:
        chosen = {key: os.environ[key] for key in CONTROLLER_ENVIRONMENT if key in os.environ}
        serve.start(
            http_options={"host": host, "port": port},
            logging_config=LOGGING,
            controller_options=controller_options(**chosen),
        )
    target = serve.RunTarget(build(args), name=name, route_prefix=prefix, logging_config=LOGGING)
    try:
        serve.run_many(
            [target],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
    except (serve.exceptions.RayServeException, ValueError) as error:
        raise PeftServeError(str(error).splitlines()[-1]) from None
    http = serve_client().http_config  # an existing cluster keeps its own address
    return Deployed(name, url_of(http.host, http.port, prefix))


def find(name: str | None) -> Deployed:
    """The application of that name, or the only one with a model."""
    applications = serve.status().applications
    ours = [
        each
        for each, status in applications.items()
        if any(map(is_model_deployment, status.deployments))
    ]
    choices = ours or list(applications)
    if name is None and len(choices) == 1:
        name = choices[0]
    if name is None or name not in applications:
        running = listed(applications) or "none"
        raise PeftServeError(f"Give --name, with an application of this cluster: {running}.")
    return Deployed(name, url="")
