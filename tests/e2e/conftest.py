import pytest

from browser import open_page
from cluster import Cluster
from harness import Scene


@pytest.fixture
def scene(tmp_path):
    with Scene(tmp_path) as scene:
        yield scene
        # pytest shows these after a failure.
        for log in scene.logs:
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")


@pytest.fixture
def page():
    with open_page() as page:
        yield page


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Scene(tmp_path_factory.mktemp("cluster")) as scene:
        yield Cluster(scene)
