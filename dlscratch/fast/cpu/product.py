"""The matrix product, which does the arithmetic of every dense and convolution stage.

What makes it fast:
- A tile of six rows by one Vector of sums stays in registers for the whole depth, so each value
  loaded is used many times.
- The left matrix is read through two tables: element (row, k) is at rows[row] + columns[k]. With
  the right tables, an image *is* its im2col matrix or that matrix's transpose, without a copy.
- The right matrix is packed into panels one Vector wide, and a panel stays in the first-level
  cache while all rows pass by.
"""

from typing import NamedTuple

import numpy as np

from dlscratch.backend import Array
from dlscratch.fast.cpu.compiler import Floats, Ints, Kernel, inline
from dlscratch.fast.cpu.machine import LANES
from dlscratch.fast.cpu.primitives import at_least, relu_floor
from dlscratch.fast.cpu.program import Worker, blocks, length
from dlscratch.fast.cpu.tensor import offsets, steps
from dlscratch.fast.cpu.vectors import (
    Vector,
    load,
    load_first,
    lower_half,
    shifted,
    splat,
    store,
    store_first,
)

TILE_ROWS = 6
PANEL_DEPTH = 5120 // LANES  # 20 KiB: most of a first-level cache
BLOCK_FLOATS = 32 * 1024  # 128 KiB: a share of a second-level cache


class Matrix(NamedTuple):
    """Element (i, j) lies rows[i] + columns[j] floats after the start of `data`."""

    data: Array
    rows: Array
    columns: Array

    @classmethod
    def of(cls, array: Array) -> "Matrix":
        rows, columns = zip(array.shape, steps(array), strict=True)
        return cls(array, offsets(rows), offsets(columns))

    @property
    def T(self) -> "Matrix":
        return Matrix(self.data, self.columns, self.rows)

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> "Matrix":
        return Matrix(self.data, self.rows[rows], self.columns[columns])


def as_panels(rows: Array) -> Array:
    """View (depth, columns) with padded columns as (panels, depth, LANES), without packing."""
    return rows.reshape(len(rows), -1, LANES).transpose(1, 0, 2)


@inline
def _finish(
    sums: Vector, c: Floats, at: int, bias: Floats, accumulate: int, floor: Vector, width: int
) -> None:
    start = shifted(c, at) if accumulate else bias
    if width == LANES:
        store(c, at, at_least(floor, sums + load(start, 0)))
    else:
        store_first(c, at, at_least(floor, sums + load_first(start, 0, width)), width)


@inline
def _tile(
    height: int, half: bool, c: Floats, c_rows: Ints, a: Floats, a_rows: Ints, a_columns: Ints,
    b: Floats, b_step: int, depth: int, bias: Floats, accumulate: int, floor: Vector, width: int,
) -> None:  # fmt: skip
    """`height` and `half` are constants at each use, so the compiler drops what is not stored."""
    last = height - 1
    a0, a1 = shifted(a, a_rows[0]), shifted(a, a_rows[min(1, last)])
    a2, a3 = shifted(a, a_rows[min(2, last)]), shifted(a, a_rows[min(3, last)])
    a4, a5 = shifted(a, a_rows[min(4, last)]), shifted(a, a_rows[min(5, last)])
    c0 = c1 = c2 = c3 = c4 = c5 = splat(0)
    for k in range(depth):
        row_of_b, at = load(b, k * b_step), a_columns[k]
        c0 += row_of_b * a0[at]
        c1 += row_of_b * a1[at]
        c2 += row_of_b * a2[at]
        c3 += row_of_b * a3[at]
        c4 += row_of_b * a4[at]
        c5 += row_of_b * a5[at]
        if half:
            c0, c1, c2 = lower_half(c0), lower_half(c1), lower_half(c2)
            c3, c4, c5 = lower_half(c3), lower_half(c4), lower_half(c5)
    _finish(c0, c, c_rows[0], bias, accumulate, floor, width)
    if height > 1:
        _finish(c1, c, c_rows[1], bias, accumulate, floor, width)
        _finish(c2, c, c_rows[2], bias, accumulate, floor, width)
        _finish(c3, c, c_rows[3], bias, accumulate, floor, width)
    if height > 4:
        _finish(c4, c, c_rows[4], bias, accumulate, floor, width)
    if height > 5:
        _finish(c5, c, c_rows[5], bias, accumulate, floor, width)


@inline
def _next_height(remaining: int) -> int:
    """Tiles of 5 and 4 are nearly as efficient as 6, so a remainder is spread over the last few."""
    if remaining > 25:
        return TILE_ROWS
    tiles = (remaining + TILE_ROWS - 1) // TILE_ROWS
    return (remaining + tiles - 1) // tiles


@Kernel
def _product(
    c: Floats, c_rows: Ints, c_columns: Ints, a: Floats, a_rows: Ints, a_columns: Ints,
    b: Floats, b_panel: int, b_step: int, rows: int, depth: int, columns: int,
    bias: Floats, accumulate: int, relu: int, planes: int, c_plane: int, a_plane: int, b_plane: int,
) -> None:  # fmt: skip
    floor = relu_floor(relu)
    for plane in range(planes):
        left = shifted(a, plane * a_plane)
        for column in range(0, columns, LANES):
            out = shifted(c, plane * c_plane + c_columns[column])
            panel = shifted(b, plane * b_plane + column // LANES * b_panel)
            start, width = shifted(bias, column), min(columns - column, LANES)
            row = 0
            while row < rows:
                height = _next_height(rows - row)
                cs, ats = shifted(c_rows, row), shifted(a_rows, row)
                rest = (a_columns, panel, b_step, depth, start, accumulate, floor, width)
                if height == 6 and width <= LANES // 2:
                    _tile(6, True, out, cs, left, ats, *rest)
                elif height == 6:
                    _tile(6, False, out, cs, left, ats, *rest)
                elif height == 5:
                    _tile(5, False, out, cs, left, ats, *rest)
                elif height == 4:
                    _tile(4, False, out, cs, left, ats, *rest)
                else:
                    _tile(1, False, out, cs, left, ats, *rest)
                    height = 1
                row += height


def multiply(
    worker: Worker,
    c: Matrix,
    a: Matrix,
    b: Array,
    bias: Array | None = None,
    accumulate: bool = False,
    relu: bool = False,
) -> None:
    """c = a b + bias on one core, or c += a b, and then ReLU if asked.

    c: each run of LANES columns must be contiguous
    b: (panels, depth, LANES). With a further axis in front it holds many planes, and so must the
        first axis of c.data and of a.data; each plane is a product of its own.
    """
    rows, depth, columns = len(a.rows), len(a.columns), len(c.columns)
    assert (len(c.rows), b.shape[-2]) == (rows, depth) and b.shape[-3] * LANES >= columns
    planes = (len(b), *(steps(m)[0] for m in (c.data, a.data, b))) if b.ndim == 4 else (1, 0, 0, 0)
    bias = np.zeros(columns, np.float32) if bias is None else bias
    for ks in blocks(slice(0, depth), PANEL_DEPTH):
        for rs in blocks(slice(0, rows), BLOCK_FLOATS // length(ks), unit=TILE_ROWS):
            worker.call(
                _product, c.data, c.rows[rs], c.columns, a.data, a.rows[rs], a.columns[ks],
                b[..., ks, :], *steps(b)[-3:-1], length(rs), length(ks), columns,
                bias, accumulate or ks.start > 0, relu and ks.stop == depth, *planes,
            )  # fmt: skip
