"""A layer as plain data and back, so that a model file can be opened without its script."""

import inspect
from collections.abc import Mapping
from typing import Any

from dlscratch import layers
from dlscratch.backend import Array
from dlscratch.layers._protocol import Layer

_CLASSES = {name: getattr(layers, name) for name in layers.__all__ if name[0].isupper()}


class OwnLayerError(Exception):
    """The description has a layer whose code is not in the library. The argument is its type."""


def is_unchanged(layer: Layer) -> bool:
    """Whether this is one of the library's layers, and neither a subclass nor patched."""
    is_ours = _CLASSES.get(type(layer).__name__) is type(layer)
    return is_ours and not {"forward", "backward"} & vars(layer).keys()


def describe(layer: Layer, array_names: Mapping[int, str]) -> dict[str, Any]:
    """Record a constructor's arguments, which our layers keep as attributes of the same names.

    array_names: the name under which each array is saved, by its id
    """
    if not is_unchanged(layer):
        return {"type": type(layer).__name__, "own_code": True}
    description: dict[str, Any] = {"type": type(layer).__name__, "arrays": {}, "settings": {}}
    for name in inspect.signature(type(layer)).parameters:
        value = getattr(layer, name)
        if name == "layers":
            description[name] = [describe(inner, array_names) for inner in value]
        elif id(value) in array_names:
            description["arrays"][name] = array_names[id(value)]
        else:
            description["settings"][name] = value
    return description


def build(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Layer:
    if description.get("own_code") or description["type"] not in _CLASSES:
        raise OwnLayerError(description["type"])
    arguments = {name: arrays[saved].copy() for name, saved in description["arrays"].items()}
    if "layers" in description:
        arguments["layers"] = [build(inner, arrays) for inner in description["layers"]]  # type: ignore[assignment]
    return _CLASSES[description["type"]](**arguments, **description["settings"])
