import gzip
import hashlib
import re

import numpy as np
import pytest

from dlscratch import load_mnist
from dlscratch.backend import device_of, to_numpy
from dlscratch.datasets._idx import read_idx
from tests.helpers import ROOT

FOLDER = ROOT / "datasets" / "mnist"


def test_the_files_are_the_published_ones():
    listed = re.findall(r"`(\S+\.gz)` \| `(\w+)`", (FOLDER / "README.md").read_text())
    assert len(listed) == 4
    for name, md5 in listed:
        assert hashlib.md5(gzip.decompress((FOLDER / name).read_bytes())).hexdigest() == md5


def test_defaults():
    (x_train, t_train), (x_test, t_test) = load_mnist()
    assert (x_train.shape, x_test.shape, x_train.dtype) == ((60000, 784), (10000, 784), np.float32)
    assert (x_train.min(), x_train.max()) == (0, 1)
    assert (t_train[:5].tolist(), t_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])


def test_options(device):
    _, (x, t) = load_mnist(normalize=False, flatten=False, one_hot_label=True)
    assert (x.shape, x.dtype, device_of(x)) == ((10000, 1, 28, 28), np.uint8, device)
    assert to_numpy(t[0]).tolist() == np.eye(10)[7].tolist()
    x[0] = 0  # the caller's to change


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:100],
        lambda data: b"<html>",
        lambda data: gzip.compress(b"<html>"),
        lambda data: gzip.compress(gzip.decompress(data)[:-1]),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    (tmp_path / "labels.gz").write_bytes(
        damage((FOLDER / "t10k-labels-idx1-ubyte.gz").read_bytes())
    )
    with pytest.raises(ValueError, match=r"labels\.gz"):
        read_idx(tmp_path / "labels.gz")
