import functools
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import dlscratch
from dlscratch import _gpu
from dlscratch.backend import gpu_available
from tests.standin import cupy as standin_cupy

os.environ.pop("DLSCRATCH_DEVICE", None)
os.environ["MPLBACKEND"] = "agg"

# `--hypothesis-profile=thorough` searches further, and differently each time.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("thorough", max_examples=400, derandomize=False, **_common)
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.load_profile("quick")

has_real_gpu = functools.cache(gpu_available)
GPUS = ["standin", pytest.param("real", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def seeded():
    dlscratch.seed(0)


@pytest.fixture
def standin(monkeypatch):
    """Make `import cupy` give the stand-in."""
    has_real_gpu()  # settled first, so that the stand-in is never taken for a card
    monkeypatch.setitem(sys.modules, "cupy", standin_cupy)
    _gpu._try_card.cache_clear()
    standin_cupy.counts.clear()
    return standin_cupy


def _choose(request):
    if request.param == "standin":
        request.getfixturevalue("standin")
    elif request.param == "real" and not has_real_gpu():
        pytest.skip("needs a GPU")
    return "cpu" if request.param == "cpu" else "gpu"


@pytest.fixture(params=GPUS)
def gpu(request):
    """The stand-in, then a real card. The configured device stays the CPU."""
    return _choose(request)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    """Each device in turn, configured as the default."""
    with dlscratch.using_config(device=(name := _choose(request))):
        yield name


@pytest.fixture(scope="session")
def mnist():
    """The first 2,000 training images and their labels, on the host."""
    with dlscratch.using_config(device="cpu"):
        (x, t), _ = dlscratch.load_mnist(flatten=False)
    return x[:2000].copy(), t[:2000].copy()
