"""Notice where a config's `deployments:` entry has replaced an option that we rely on."""

from collections.abc import Iterator

import ray

from serve_app.serving.ray_private import autoscaling_config
from serve_app.serving.scaling import scale_on_rows

POLICY = f"{scale_on_rows.__module__}:{scale_on_rows.__name__}"


def lost_options(num_gpus: float) -> Iterator[str]:
    """A key in that entry replaces our whole value, and not only the parts that it names."""
    autoscaling = autoscaling_config()
    if autoscaling and "ray.serve" in str(autoscaling.policy.policy_function):
        yield (
            "`autoscaling_config` under `deployments` has dropped the policy, so the model will "
            f"not scale up with its load. Add `policy: {{policy_function: '{POLICY}'}}` to it."
        )
    granted = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    if num_gpus and not granted:
        yield (
            "`ray_actor_options` under `deployments` has dropped the replica's GPUs. Add "
            f"`num_gpus: {num_gpus:g}` to it."
        )
