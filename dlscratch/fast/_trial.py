"""Comparing tuned code with the textbook code before it is trusted.

Readers edit layers/ and optimizers.py, and the kernels know nothing of that. So each stage runs
once beside its layers, on copies and a few random samples. `kernels` is a device's package.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dlscratch._parameters import Inventory, LiveArrays
from dlscratch.backend import Array
from dlscratch.layers import MeanSquaredError, Residual, SoftmaxWithLoss
from dlscratch.layers._protocol import Layer, run_forward

_SAMPLES = 4
_TOLERANCE = 2e-3  # on the norm: above float32's rounding, below any deliberate edit
_ATTEMPTS = 3  # rounding can tip a value over a ReLU's kink, but not every time

_Results = list[tuple[Any, Any]]  # pairs of (tuned, textbook)


class ShapeRefused(Exception):
    """The textbook layers do not take samples of this shape."""


def disagreeing_layers(kernels: Any, layers: Sequence[Layer], shape: tuple[int, ...]) -> str | None:
    """Name the first stage that differs from its layers, for samples of this shape."""
    for _, run in kernels.fused_runs(layers):
        next_shape = _output_shape(run, shape)
        if not _agrees(functools.partial(_stage_results, kernels, run, shape)):
            return " + ".join(type(layer).__name__ for layer in run)
        shape = next_shape
    return None


def loss_agrees(kernels: Any, layer: Layer, shape: tuple[int, ...]) -> bool:
    def results(rng: np.random.Generator) -> _Results:
        x = _noise(rng, (_SAMPLES, *shape))
        if isinstance(layer, SoftmaxWithLoss):
            t: Array = rng.integers(shape[0], size=_SAMPLES)
        else:
            t = _noise(rng, x.shape) if isinstance(layer, MeanSquaredError) else rng.random(x.shape)
        tuned, textbook = kernels.Loss(layer, x.shape, 1), copy.copy(layer)
        return [
            (tuned.forward(x, t), textbook.forward(x, t)),
            (tuned.backward(), textbook.backward()),
        ]

    return _agrees(results)


def optimizer_agrees(kernels: Any, optimizer: Any) -> bool:
    def results(rng: np.random.Generator) -> _Results:
        tuned, textbook = copy.copy(optimizer), copy.copy(optimizer)
        for twin in (tuned, textbook):
            vars(twin).update({name: {} for name, v in vars(twin).items() if isinstance(v, dict)})
            twin.lr, twin.iter = 0.5, 0
        start = _noise(rng, (40,))
        ours, theirs, grads = {"p": start.copy()}, {"p": start.copy()}, {"p": start.copy()}
        update = kernels.Update(tuned, ours, grads, frozenset(), 1)
        for _ in range(3):
            grads["p"][:] = _noise(rng, start.shape) * np.logspace(-8, 1, len(start))
            update.run(0)
            textbook.update(theirs, grads)
        return [(ours["p"] - start, theirs["p"] - start)]

    return _agrees(results)


def _output_shape(layers: Sequence[Layer], shape: tuple[int, ...]) -> tuple[int, ...]:
    x = np.zeros((1, *shape))
    try:
        with np.errstate(all="ignore"):  # the weights may have diverged
            for layer in map(_fresh_copy, layers):
                x = run_forward(layer, x, train_flg=False)
    except ValueError as error:
        raise ShapeRefused from error
    return x.shape[1:]


def _stage_results(
    kernels: Any, layers: Sequence[Layer], shape: tuple[int, ...], rng: np.random.Generator
) -> _Results:
    textbook = [_fresh_copy(layer) for layer in layers]
    for name, array in (arrays := _arrays(textbook)).items():
        # Random values, since a bias of 0 or a diverged weight would hide a difference.
        scale = 1 / np.sqrt(array.size / len(array))
        arrays[name] = scale * rng.normal(size=array.shape)
        if name.startswith("running_var"):
            arrays[name] = np.abs(arrays[name]) + 0.1
    tuned = [_fresh_copy(layer) for layer in textbook]

    results: _Results = []
    for train in (False, True):
        out = x = _noise(rng, (_SAMPLES, *shape))
        for layer in textbook:
            out = run_forward(layer, out, train)
        segment = kernels.Segment(tuned, x.shape, train, True, kernels.GradientBuffers(), 1)
        results.append((segment.forward(x), out))

    dx = dout = _noise(rng, out.shape)
    for layer in reversed(textbook):
        dx = layer.backward(dx)
    results.append((segment.backward(dout), dx))
    results += zip(_arrays(tuned).values(), _arrays(textbook).values(), strict=True)
    return [*results, *zip(_gradients(tuned), _gradients(textbook), strict=True)]


def _agrees(results: Callable[[np.random.Generator], _Results]) -> bool:
    rng = np.random.default_rng(0)
    return any(_are_close(results(rng)) for _ in range(_ATTEMPTS))


def _are_close(results: _Results) -> bool:
    # The floor is for gradients that are truly 0, such as a bias's before batch norm.
    floor = 1e-3 * max(np.linalg.norm(np.ravel(textbook)) for _, textbook in results)
    return all(
        np.shape(tuned) == np.shape(textbook)
        and np.linalg.norm(np.ravel(tuned - textbook))
        <= _TOLERANCE * max(np.linalg.norm(np.ravel(textbook)), floor)
        for tuned, textbook in results
    )


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return 4 * rng.standard_normal(shape, np.float32)  # wide enough to meet a cap, as in ReLU6


def _fresh_copy(layer: Layer) -> Layer:
    """Layers replace their attributes and never write into them, so a shallow copy is enough."""
    twin = copy.copy(layer)
    if isinstance(layer, Residual):
        twin.layers = tuple(map(_fresh_copy, layer.layers))
    return twin


def _inventory(layers: Sequence[Layer]) -> Inventory:
    return Inventory({str(i): layer for i, layer in enumerate(layers)})


def _arrays(layers: Sequence[Layer]) -> LiveArrays:
    inventory = _inventory(layers)
    return LiveArrays(inventory.params | inventory.state)


def _gradients(layers: Sequence[Layer]) -> Iterator[Array]:
    return iter(_inventory(layers).gradients().values())
