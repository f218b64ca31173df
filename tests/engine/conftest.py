import pytest

from tests.support.hosting import hosting


@pytest.fixture(scope="module", params=["continuous", "padded"])
def host(request, base, adapters):
    with hosting(base, adapters=adapters, engine=request.param) as host:
        yield host
