"""Hosts that share a registry stand for replicas. tests/serving/cluster has real ones."""

import threading
from contextlib import ExitStack, closing

from serve_app.files.resolve import resolve
from serve_app.messages import Load
from serve_app.registry.link import RegistryLink, new_release_id
from serve_app.registry.state_dir import StateDir
from serve_app.registry.writer import Registry
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import request

PROMPT = tiny.PROMPTS[0]


class Cluster:
    """It outlives its deployments, and its `state_dir` outlives `stop`."""

    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.is_reachable = threading.Event()
        self.is_reachable.set()
        self._hosts = ExitStack()
        self._state = self._registry = None

    def __getattr__(self, method):
        first = self._registry

        def call(*arguments):
            self.is_reachable.wait()
            return getattr(self._registry or first, method)(*arguments)

        return call

    def deploy(self, model, **settings):
        """Returns a function that starts one more replica."""
        if self._registry is None:
            self._state = StateDir(str(self.state_dir))
            self._registry = Registry(self._state)
        settings = parse_settings({"model": model, "tuning": False, **settings})
        resolved = resolve(settings)
        release_id = new_release_id()

        def start(user_config=None):
            link = RegistryLink(self, release_id)
            try:
                host = ModelHost(settings, 0, resolved, awaits_user_config=True, link=link)
            except Exception:
                link.close()
                raise
            self._hosts.enter_context(closing(host))
            host.reconfigure(user_config)
            return host

        return start

    def restart_the_registry(self):
        self._state.close()
        self._state = StateDir(str(self.state_dir))
        self._registry = Registry(self._state)

    def stop(self):
        self.is_reachable.set()
        self._hosts.close()
        if self._state:
            self._state.close()
        self._state = self._registry = None


def load(host, name, path, replaces=True):
    return host.changes.load(Load(name, str(path), replaces))


def answer(host, name=None):
    [result] = host.complete([request(PROMPT, name)])
    return [update.token.id for update in result.updates]
