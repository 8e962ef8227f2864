"""`pytest --gpu-path` runs every test as it would run on one GPU, with the CPU executing the programs."""

import pytest
from gpu_path import as_on_a_gpu


def pytest_addoption(parser):
    parser.addoption("--gpu-path", action="store_true", help=__doc__)


@pytest.fixture(scope="session", autouse=True)
def chosen_path(request):
    if request.config.getoption("--gpu-path"):
        with as_on_a_gpu():
            yield
    else:
        yield
