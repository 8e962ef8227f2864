"""`pytest --gpu-path` runs every test as it would run on one GPU, with the CPU executing the programs."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from jaxlik.engine.runtime.backend import Backend


@contextmanager
def as_on_a_gpu(free=60 * 2**30):
    chosen = Backend.of

    def of(_, device=None):
        return replace(chosen(device), is_resident=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "of", classmethod(of))
        patch.setattr(Backend, "is_cpu", False)
        patch.setattr(Backend, "free_memory", lambda _: free)
        yield


def pytest_addoption(parser):
    parser.addoption("--gpu-path", action="store_true", help=__doc__)


@pytest.fixture(scope="session", autouse=True)
def chosen_path(request):
    if request.config.getoption("--gpu-path"):
        with as_on_a_gpu():
            yield
    else:
        yield
