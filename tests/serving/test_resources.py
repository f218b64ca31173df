import pytest

from serve_app.serving.resources import max_replicas, replica_resources
from serve_app.settings import parse_settings

AUTO = parse_settings({"model": "any"})


@pytest.mark.parametrize(
    ("nodes", "applications", "gpus", "cpus", "replicas"),
    [
        ([{"CPU": 8}], [], 0, 8, 1),
        ([{"CPU": 8}], [{}, {}], 0, 4, 1),
        ([{"CPU": 2}], [{}, {}, {}], 0, 0.66, 1),
        ([{"CPU": 8}], [{}, {"num_cpus": 6}], 0, 2, 1),
        ([{"CPU": 4}] * 2, [{}, {}, {}], 0, 2, 1),
        ([{"CPU": 8, "GPU": 1}], [{}, {}], 0.5, 1, 1),
        ([{"CPU": 8, "GPU": 2}], [{}, {}, {}], 0.5, 1, 1),
        ([{"CPU": 8, "GPU": 4}], [{}, {}], 1, 1, 2),
        ([{"CPU": 0}], [{}], 0, 1, 1),
    ],
)
def test_the_applications_of_a_config_share_what_is_there(
    nodes, applications, gpus, cpus, replicas
):
    resources = replica_resources(AUTO, nodes, applications)
    assert resources == {"num_gpus": gpus, "num_cpus": cpus}
    assert max_replicas(AUTO, resources, nodes, applications) == replicas


@pytest.mark.parametrize(
    ("autoscaling", "gpus", "nodes", "most"),
    [
        ({}, 0, [{"CPU": 2}], 1),
        ({}, 1, [{"CPU": 64, "GPU": 1}], 1),
        ({}, 0.5, [{"CPU": 64, "GPU": 1}, {"CPU": 64}], 2),
        ({}, 1, [{"CPU": 64, "GPU": 8}], 4),
        ({"min_replicas": 6}, 1, [{"CPU": 2}], 6),
        ({"max_replicas": 9}, 1, [{"CPU": 2}], 9),
    ],
)
def test_by_default_no_replica_is_wanted_that_has_no_place(autoscaling, gpus, nodes, most):
    settings = parse_settings({"model": "any", "autoscaling": autoscaling})
    assert max_replicas(settings, {"num_gpus": gpus, "num_cpus": 2}, nodes, []) == most
