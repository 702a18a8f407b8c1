import contextlib
import functools

import pytest

from tests.support.clusters import BEDS, Cluster


@pytest.fixture(scope="session")
def beds():
    """Starts each kind of bed when it is first asked for."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(kind.running()))


@pytest.fixture
def cluster(request, beds, empty_folder, monkeypatch):
    with Cluster(request.param, beds(BEDS[request.param])).entered(monkeypatch) as cluster:
        yield cluster
