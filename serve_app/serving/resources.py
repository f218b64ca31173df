"""What `auto` means for a replica's CPUs and GPUs, and for the number of replicas."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray

from serve_app.errors import SettingsError
from serve_app.serving.ray_private import serve_client
from serve_app.settings import Settings
from serve_app.settings.endpoint import args_of_bases

logger = logging.getLogger(__name__)

_MOST_AUTO_CPUS = 16
_MOST_AUTO_REPLICAS = 4

Node = Mapping[str, float]
"""Its resources, as Ray names them."""
Args = Mapping[str, Any]


def live_nodes(bases: Iterable[Settings]) -> list[Node]:
    if not ray.is_initialized():
        if not any(map(_follows_the_cluster, bases)):
            return []
        ray.init()  # as `serve.run` is about to
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def applications_in_the_config() -> list[Args]:
    """The `args` of each application of ours in the config that Serve is deploying, if any."""
    client = serve_client()
    if not client:
        return []
    applications = client.get_serve_details()["applications"].values()
    configs = (each.get("deployed_app_config") or {} for each in applications)
    ours = (each for each in configs if each.get("import_path", "").startswith("serve_app"))
    return [config.get("args") or {} for config in ours]


def bases_in(args: Args) -> list[Args]:
    """Each shares the cluster as an application does. Wrong ones fail in their own `build`."""
    with suppress(SettingsError):
        return list(args_of_bases(args).values())
    return [args]


def why_not_all_start(
    bases: Mapping[str, Settings], nodes: Sequence[Node], applications: Sequence[Args]
) -> str | None:
    """If several bases' first replicas together need more than the cluster has."""
    if len(bases) == 1 or not nodes:
        return None
    for kind, key in (("GPU", "num_gpus"), ("CPU", "num_cpus")):
        wanted = sum(
            replica_resources(settings, nodes, applications)[key] * _at_start(settings)
            for settings in bases.values()
        )
        present = sum(node.get(kind, 0) for node in nodes)
        if wanted > present + 1e-6:
            return (
                f"The first replicas of `models` need {wanted:g} {kind}s, and there are "
                f"{present:g}. Lower `{key}` or `min_replicas`."
            )
    return None


def replica_resources(
    settings: Settings, nodes: Sequence[Node], applications: Sequence[Args]
) -> dict[str, float]:
    gpus = settings.num_gpus
    if gpus == "auto":
        gpus = min(_share("GPU", nodes, applications), 1)
        if gpus and (settings.tensor_parallel_size or 1) > 1:
            gpus = settings.tensor_parallel_size or 1
    cpus = settings.num_cpus
    if cpus == "auto":
        cpus = min(_share("CPU", nodes, applications), math.ceil(gpus) or _MOST_AUTO_CPUS)
        if not any(node.get("CPU") for node in nodes):  # its workers have not joined yet
            cpus = 1
    for kind, wanted in (("GPU", gpus), ("CPU", cpus)):
        most = max((node.get(kind, 0) for node in nodes), default=math.inf)
        if wanted > most:
            key = f"num_{kind.lower()}s"
            logger.warning(
                "`%s` is %g, and no node of this cluster has more than %g. The model cannot "
                "start until such a node joins. Add one, or lower `%s`.",
                *(key, wanted, most, key),
            )
    return {"num_gpus": gpus, "num_cpus": cpus}


def max_replicas(
    settings: Settings,
    resources: Mapping[str, float],
    nodes: Sequence[Node],
    applications: Sequence[Args],
) -> int:
    """While Serve wants a replica that it cannot place, it updates none of the others."""
    autoscaling = settings.autoscaling
    if autoscaling.max_replicas:
        return autoscaling.max_replicas
    needs = {"GPU": resources["num_gpus"], "CPU": resources["num_cpus"]}
    sharing = max(1, len(applications))
    if any(args.get("num_cpus") or args.get("num_gpus") for args in applications) and sharing > 1:
        nodes = []  # what the others leave is not known
    places = 0
    for node in nodes:
        counts = (int(node.get(kind, 0) / need) for kind, need in needs.items() if need)
        places += min(counts, default=_MOST_AUTO_REPLICAS * sharing)
    return max(1, _at_start(settings), min(places // sharing, _MOST_AUTO_REPLICAS))


def _at_start(settings: Settings) -> int:
    return settings.autoscaling.initial_replicas or settings.autoscaling.min_replicas


def _follows_the_cluster(settings: Settings) -> bool:
    is_auto = "auto" in (settings.num_gpus, settings.num_cpus)
    return is_auto or not settings.autoscaling.max_replicas


def _share(kind: str, nodes: Sequence[Node], applications: Sequence[Args]) -> float:
    """An equal part of a node, for each application that leaves this resource to `auto`."""
    sizes = [node[kind] for node in nodes if node.get(kind)]
    if not sizes:
        return 0
    asked = [args.get(f"num_{kind.lower()}s") for args in applications]
    fixed = [count for count in asked if isinstance(count, int | float)]
    per_node = math.ceil(max(1, len(asked) - len(fixed)) / len(sizes))
    left = max(0, min(max(sizes), sum(sizes) - sum(fixed)))
    if kind == "GPU" and left < per_node:  # a replica's part must lie on one card
        per_card = math.ceil(per_node / max(1, math.floor(left)))
        return math.floor(100 * min(left, 1) / per_card) / 100
    share = left / per_node
    return math.floor(share) if share >= 1 else math.floor(100 * share) / 100
