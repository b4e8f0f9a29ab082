"""Files of named arrays: our own .npz, and the pickles that the book's code saves."""

import os
import pickle
import uuid
import warnings
import zipfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from dlscratch.backend import Array, to_numpy

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 1
_VERSION_KEY = "__format_version__"


def save(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write to exactly `path`. It holds the old file or the new one at all times, never a part."""
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    contents: dict[str, Any] = {name: to_numpy(array) for name, array in arrays.items()}
    contents[_VERSION_KEY] = np.array(FORMAT_VERSION)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(unfinished, "wb") as file:
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def load_into(
    path: PathLike, params: MutableMapping[str, Array], state: MutableMapping[str, Array]
) -> None:
    """Fill `params` and `state` in place, or raise and change nothing."""
    saved, is_ours = _read(Path(path).expanduser())
    targets = {**params, **state}
    # Files from elsewhere usually hold parameters alone.
    left_as_is = [] if is_ours else [name for name in state if name not in saved]

    problems = [f"the network has no {name}" for name in saved if name not in targets]
    for name, target in targets.items():
        if name not in saved:
            if name not in left_as_is:
                problems.append(f"the file has no {name}")
        elif saved[name].shape != target.shape:
            problems.append(
                f"{name} is {saved[name].shape} in the file but {target.shape} in the network"
            )
    if problems:
        raise ValueError(f"{path} does not fit this network: {'; '.join(problems)}")
    if left_as_is:
        warnings.warn(f"{path} has no {', '.join(left_as_is)}; left unchanged", stacklevel=3)

    for name, values in saved.items():
        owner = params if name in params else state
        owner[name] = np.array(values, order="C")


def _read(path: Path) -> tuple[dict[str, Array], bool]:
    with open(path, "rb") as file:
        start = file.read(2)
        file.seek(0)
        if not start.startswith((b"PK", b"\x80")):
            what = f"starts with {start!r}" if start else "is empty"
            raise ValueError(f"{path} is neither an .npz file nor a pickle: it {what}")
        try:
            saved = _read_npz(file) if start == b"PK" else _ArrayUnpickler(file).load()
        except Exception as error:  # damaged bytes can make these readers raise nearly anything
            cause = "it is cut short or damaged" if _means_damage(error) else error
            raise ValueError(f"{path} cannot be read: {cause}") from error

    if not isinstance(saved, dict):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a dict of arrays")
    version = saved.pop(_VERSION_KEY, None)
    if version is not None and not np.array_equal(version, FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, but this dlscratch reads version "
            f"{FORMAT_VERSION}; upgrade dlscratch"
        )
    for name, values in saved.items():
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu":
            raise ValueError(f"{path}: {name!r} is not an array of real numbers")
    return saved, version is not None


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    with np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def _means_damage(error: Exception) -> bool:
    return isinstance(error, EOFError | zipfile.BadZipFile | pickle.UnpicklingError | MemoryError)


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle may name any function, and loading calls it. This admits only what arrays need."""

    _ADMITTED = frozenset(
        {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),  # protocol 5
            ("_codecs", "encode"),  # protocol 2 stores bytes as text
            ("collections", "OrderedDict"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        current_module = module.replace("numpy.core.", "numpy._core.")  # NumPy 1's name for it
        if (current_module, name) not in self._ADMITTED:
            raise ValueError(f"it asks for {module}.{name}, and only NumPy arrays are admitted")
        if name == "dtype":
            return _number_dtype
        return super().find_class(current_module, name)


def _number_dtype(code: str, *_flags: Any) -> np.dtype[Any]:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "fiu":
        raise ValueError(f"it holds an array of type {dtype}, and only numbers are admitted")
    return dtype
