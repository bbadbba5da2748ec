import pytest

from tests.support import weather


@pytest.fixture(scope="session")
def model(toy_folder, toy, tmp_path_factory):
    with weather.serve(toy_folder, toy, tmp_path_factory.mktemp("weather")) as model:
        yield model
