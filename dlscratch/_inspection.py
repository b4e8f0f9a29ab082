"""Running layers in order to look at them, without disturbing training."""

import contextlib
import copy
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dlscratch._parameters import Inventory, attributes_of, walk
from dlscratch.backend import Array
from dlscratch.layers import Dropout
from dlscratch.layers._protocol import Layer, run_forward

Reset = Callable[[], None]


@contextlib.contextmanager
def repeatable(owners: Iterable[Any], device: str) -> Iterator[Reset]:
    """Yield `rewind`: after each call of it, these copied layers draw the same random numbers.

    Afterwards the global generators are as they were, so training goes on as if nothing had run.
    """
    owners = list(owners)
    has_user_code = any(not type(owner).__module__.startswith("dlscratch.") for owner in owners)
    with contextlib.ExitStack() as stack:
        resets = [_reset_of(np.random), _reset_of(random)]
        if device != "cpu" and has_user_code:
            # CuPy's state cannot be read, so its generator is set aside for a seeded one.
            gpu_random = sys.modules["cupy"].random
            stack.callback(gpu_random.set_random_state, gpu_random.get_random_state())
            gpu_random.set_random_state(gpu_random.RandomState(0))
            resets.append(functools.partial(gpu_random.seed, 0))
        for owner in owners:
            resets += _own_resets(owner)

        def rewind() -> None:
            for reset in resets:
                reset()

        stack.callback(rewind)
        rewind()
        yield rewind


def _own_resets(owner: Any) -> Iterator[Reset]:
    for name, value in attributes_of(owner).items():
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            yield _reset_of(value)
        elif type(value) is int:  # perhaps a count of calls, from which a mask is derived
            yield functools.partial(object.__setattr__, owner, name, value)
    if isinstance(owner, Dropout):  # back to the latest mask, if there has been one
        yield functools.partial(setattr, owner, "calls", max(owner.calls - 1, 0))


def _reset_of(generator: Any) -> Reset:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if hasattr(generator, "get_state"):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(generator.setstate, generator.getstate())


def summary_table(layers: Mapping[str, Layer], inventory: Inventory, x: Array, device: str) -> str:
    """Pass `x` through copies of the layers, and list what each gives and holds."""
    rows = [("layer", "type", "output", "parameters"), ("input", "", str(x.shape[1:]), "")]
    layers = copy.deepcopy(layers)
    with repeatable((layer for _, layer in walk(layers)), device):
        for name, layer in layers.items():
            x = run_forward(layer, x, train_flg=False)
            size = sum(
                slot.value.size
                for slot in inventory.params.values()
                if f"{slot.layer_name}.".startswith(f"{name}.")
            )
            rows.append((name, type(layer).__name__, str(x.shape[1:]), f"{size:,}" if size else ""))
    rows.append(("total", "", "", f"{sum(s.value.size for s in inventory.params.values()):,}"))
    return table(rows, "<<<>")


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Lay out rows of text in columns. `alignments` has a "<" or a ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
