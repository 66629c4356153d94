import pytest

from tests.training import processes


@pytest.fixture
def launch(tmp_path):
    with processes.open_launcher(tmp_path) as launch:
        yield launch
