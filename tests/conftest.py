import os
from pathlib import Path

import pytest

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# Tests run side by side, and the spinning threads of one would starve the other.
os.environ["OMP_WAIT_POLICY"] = "passive"


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINMARK_CACHE", str(folder))
        patch.delenv("OMP_NUM_THREADS", raising=False)
        yield folder


@pytest.fixture(scope="session")
def fashion_mnist():
    if not FASHION_MNIST.is_dir():
        assert not os.environ.get("CI"), "CI must install dataset-fashion-mnist"
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return FASHION_MNIST


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
