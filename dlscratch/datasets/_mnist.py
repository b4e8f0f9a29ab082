"""MNIST, which ships with the library."""

from typing import TypeAlias

import numpy as np

from dlscratch._bundled import bundled_folder
from dlscratch.backend import Array, to_device
from dlscratch.config import get_config
from dlscratch.datasets._idx import read_idx

Split: TypeAlias = tuple[Array, Array]


def load_mnist(
    normalize: bool = True, flatten: bool = True, one_hot_label: bool = False
) -> tuple[Split, Split]:
    """Return (x_train, t_train), (x_test, t_test): 60,000 and 10,000 digits. Needs no network.

    The arrays are on the configured device, and the float ones in the configured dtype.

    normalize: pixels as floats from 0 to 1, instead of uint8 from 0 to 255
    flatten: images of shape (784,), instead of (1, 28, 28)
    one_hot_label: labels as float rows of length 10, instead of int64 digits
    """
    config, folder = get_config(), bundled_folder("datasets") / "mnist"

    def load(prefix: str) -> Split:
        x = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
        t = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        x = x.reshape(len(x), -1) if flatten else x[:, None]
        x = np.divide(x, 255, dtype=config.dtype) if normalize else x.copy()
        t = np.eye(10, dtype=config.dtype)[t] if one_hot_label else t.astype(np.int64)
        return to_device(x, config.device), to_device(t, config.device)

    return load("train"), load("t10k")
