import os

import pytest

from tests.support.cluster import running_cluster
from tests.support.redis import TOOLS


@pytest.fixture(scope="session", autouse=True)
def tools_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(TOOLS), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
