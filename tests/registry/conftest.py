import shutil

import pytest

from tests.support.replicas import PROMPT, Cluster


@pytest.fixture
def root(tmp_path, adapters):
    """Copies of the adapters, which a test may change."""
    for name, folder in adapters.items():
        shutil.copytree(folder, tmp_path / "root" / name)
    return tmp_path / "root"


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path / "state")
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session")
def expected(references):
    return {name: reference.tokens(PROMPT) for name, reference in references.items()}
