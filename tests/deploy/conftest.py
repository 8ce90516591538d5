import pytest

from tests.deploy.release import running_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    with running_release(tmp_path_factory.mktemp("release")) as release:
        yield release
