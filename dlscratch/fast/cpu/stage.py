"""What all tuned stages have in common."""

import functools
from collections.abc import Sequence
from typing import ClassVar

from dlscratch.backend import Array
from dlscratch.fast.cpu.machine import LANES
from dlscratch.fast.cpu.program import Program, buffer
from dlscratch.fast.cpu.tensor import Layout, Shape, Tensor
from dlscratch.layers._protocol import Layer


class GradientBuffers:
    """One array for each parameter's gradient, shared by the programs of all batch sizes."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, str, Shape], Array] = {}

    def of(self, layer: Layer, attribute: str) -> Array:
        key = (id(layer), attribute, getattr(layer, attribute).shape)
        if key not in self._arrays:
            self._arrays[key] = buffer(*key[2])
        return self._arrays[key]


class Stage:
    """Stands in for a short run of layers, for one input shape and mode.

    `forward` and `backward` compute nothing. They add kernel calls to a program, and return the
    tensors that the program will fill.
    """

    def __init__(self, layers: Sequence[Layer], gradients: GradientBuffers) -> None:
        self.layers, self.layer, self.gradients = layers, layers[0], gradients

    kinds: ClassVar[tuple[type, ...]] = ()  # the exact types that the run may start with

    @classmethod
    def match(cls, layers: Sequence[Layer]) -> int:
        """Return how many of these layers, from the first, the stage can replace."""
        return int(type(layers[0]) in cls.kinds)

    def preferred_layout(self, shape: Shape) -> Layout:
        return Layout.flat(shape)

    def accepts(self, layout: Layout) -> bool:
        return layout.size % LANES == 0

    def forward(self, program: Program, x: Tensor, train: bool) -> Tensor:
        raise NotImplementedError

    def backward(self, program: Program, dout: Tensor, dx: Tensor | None) -> None:
        """Fill the parameters' gradients, and `dx` unless nobody needs it. Only after training."""
        raise NotImplementedError

    def parameter(self, program: Program, attribute: str) -> Array:
        return program.follow(functools.partial(getattr, self.layer, attribute))

    def gradient(self, program: Program, attribute: str) -> Array:
        """Return the flat array to fill, which then appears on the layer as `dW` or `db` would."""
        array = self.gradients.of(self.layer, attribute)
        program.after.append(functools.partial(setattr, self.layer, "d" + attribute, array))
        return array.reshape(-1)


def is_at(layers: Sequence[Layer], index: int, kind: type) -> bool:
    return index < len(layers) and type(layers[index]) is kind
