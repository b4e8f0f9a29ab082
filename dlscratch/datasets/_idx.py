"""IDX, the format of MNIST: a short big-endian header, then the bytes of one array."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from dlscratch.backend import Array

_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_idx(path: Path) -> Array:
    """Return the uint8 array in a gzipped IDX file, read-only."""
    try:
        data = gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut short or is not a gzip file ({error})") from error
    if len(data) < 4 or not data.startswith(_UNSIGNED_BYTES) or len(data) < 4 + 4 * data[3]:
        raise ValueError(f"{path} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}I", data, offset=4)
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    if values.size != math.prod(shape):
        raise ValueError(f"{path} should hold an array {shape}, but has {values.size} values")
    return values.reshape(shape)
