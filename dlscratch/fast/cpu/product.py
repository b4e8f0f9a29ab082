"""The matrix product, which does the arithmetic of every dense and convolution stage.

What makes it fast:
- A tile of six rows by one Vector of sums stays in registers for the whole depth, so each value
  loaded is used many times.
- The left matrix is read through two tables: element (row, k) is at rows[row] + columns[k]. With
  the right tables, an image *is* its im2col matrix or that matrix's transpose, without a copy.
- The right matrix is packed into panels one Vector wide, and a panel stays in the first-level
  cache while all rows pass by.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlscratch.backend import Array
from dlscratch.fast.cpu.compiler import Floats, Ints, Kernel, inline
from dlscratch.fast.cpu.machine import LANES
from dlscratch.fast.cpu.primitives import at_least, relu_floor, sum_rows
from dlscratch.fast.cpu.program import Program, Worker, blocks, buffer, length
from dlscratch.fast.cpu.tensor import offsets, padded, steps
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
_PANEL_DEPTH = 5120 // LANES  # 20 KiB: most of a first-level cache
_BLOCK_FLOATS = 32 * 1024  # 128 KiB: a share of a second-level cache
_PAGE_FLOATS = 1024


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


def new_panels(depth: int, columns: int) -> Array:
    return buffer(padded(columns) // LANES, depth, LANES)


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
                # Tiles of 5 and 4 are nearly as efficient as 6, so a remainder is spread over them.
                tiles = (rows - row + TILE_ROWS - 1) // TILE_ROWS
                height = (rows - row + tiles - 1) // tiles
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
    for ks in blocks(slice(0, depth), _PANEL_DEPTH):
        for rs in blocks(slice(0, rows), _BLOCK_FLOATS // length(ks), unit=TILE_ROWS):
            worker.call(
                _product, c.data, c.rows[rs], c.columns, a.data, a.rows[rs], a.columns[ks],
                b[..., ks, :], *steps(b)[-3:-1], length(rs), length(ks), columns,
                bias, accumulate or ks.start > 0, relu and ks.stop == depth, *planes,
            )  # fmt: skip


@Kernel
def _pack_rows(
    panels: Floats, panel_step: int, b: Floats, rows: Ints, first: int, depth: int, columns: int
) -> None:
    whole = columns // LANES
    for k in range(depth):
        row = shifted(b, rows[k] + first)
        for panel in range(whole):
            store(panels, panel * panel_step + k * LANES, load(row, panel * LANES))
        if columns % LANES:
            rest = load_first(row, whole * LANES, columns % LANES)
            store(panels, whole * panel_step + k * LANES, rest)


@Kernel
def _pack_scattered(
    panels: Floats, panel_step: int, b: Floats, rows: Ints, columns: Ints, depth: int, count: int
) -> None:
    for j in range(count):
        target = shifted(panels, j // LANES * panel_step + j % LANES)
        column = shifted(b, columns[j])
        for k in range(depth):
            target[k * LANES] = column[rows[k]]


def pack(worker: Worker, panels: Array, b: Matrix) -> None:
    """Copy `b` into (panels, depth, LANES)."""
    depth, count = len(b.rows), len(b.columns)
    assert panels.shape[1] == depth and len(panels) * LANES >= count
    target = (panels, steps(panels)[0])
    if np.all(np.diff(b.columns) == 1):
        worker.call(_pack_rows, *target, b.data, b.rows, b.columns[0], depth, count)
    else:
        worker.call(_pack_scattered, *target, b.data, b.rows, b.columns, depth, count)


def matmul(
    program: Program, c: Matrix, a: Matrix, b: Matrix, bias: Array | None = None, relu: bool = False
) -> None:
    """c = a b + bias on all cores, which share the longest of the three dimensions.

    With `relu`, the bias or a long depth, c.data must be a contiguous (rows, padded columns).
    """
    rows, depth, columns = len(a.rows), len(a.columns), len(b.columns)
    is_padded = c.data.shape == (rows, padded(columns)) and np.all(np.diff(c.rows) > 0)
    if is_padded and depth > max(rows, columns):
        shares = program.split(depth, rows * padded(columns))
        if len(shares) == 1:
            return _pack_and_multiply(shares[0][0], c, a, b, bias, relu)
        parts = buffer(len(shares), *c.data.shape)
        for part, (worker, ks) in zip(parts, shares, strict=True):
            share_of_bias = bias if ks.start == 0 else None
            target = Matrix(part, c.rows, c.columns)
            _pack_and_multiply(worker, target, a.part(columns=ks), b.part(ks), share_of_bias, False)
        sum_rows(program, c.data.reshape(-1), parts.reshape(len(parts), -1), relu)
    elif rows >= columns:
        for worker, rs in program.split(rows, depth * padded(columns)):
            _pack_and_multiply(worker, c.part(rs), a.part(rs), b, bias, relu)
    else:
        for worker, cs in program.split(columns, max(rows, TILE_ROWS) * depth, unit=LANES):
            share_of_bias = None if bias is None else bias[cs]
            _pack_and_multiply(
                worker, c.part(columns=cs), a, b.part(columns=cs), share_of_bias, relu
            )


def _pack_and_multiply(
    worker: Worker, c: Matrix, a: Matrix, b: Matrix, bias: Array | None, relu: bool
) -> None:
    """Pack `b` a block at a time, each just before it is used."""
    depth = len(b.rows)
    depth_blocks = blocks(slice(0, depth), _PANEL_DEPTH)
    deepest = max(map(length, depth_blocks))
    column_blocks = blocks(slice(0, len(b.columns)), _BLOCK_FLOATS // deepest, unit=LANES)
    scratch = new_panels(deepest, max(map(length, column_blocks)))
    for cs in column_blocks:
        for ks in depth_blocks:
            panels = scratch[:, : length(ks)]
            pack(worker, panels, b.part(ks, cs))
            for rs, left in _row_blocks(worker, a.part(columns=ks), passes=len(panels)):
                multiply(
                    worker, c.part(rs, cs), left, panels,
                    None if bias is None else bias[cs], ks.start > 0, relu and ks.stop == depth,
                )  # fmt: skip


def _row_blocks(worker: Worker, a: Matrix, passes: int) -> Iterator[tuple[slice, Matrix]]:
    """Yield blocks of a's rows, which `passes` panels are about to read.

    In a transposed matrix each step in depth lands on another page. If there are passes enough
    to repay it, each block of such a matrix is first copied to where it lies close together.
    """
    rows, depth = len(a.rows), len(a.columns)
    is_transposed = depth > 1 and a.columns[1] - a.columns[0] >= _PAGE_FLOATS
    if passes < 4 or not is_transposed or np.any(np.diff(a.rows) < 0):
        yield slice(0, rows), a
        return
    row_blocks = blocks(slice(0, rows), _BLOCK_FLOATS // 2 // depth, unit=TILE_ROWS)
    scratch = new_panels(depth, max(np.ptp(a.rows[rs]) + 1 for rs in row_blocks))
    for rs in row_blocks:
        first, last = a.rows[rs][[0, -1]]
        pack(worker, scratch, Matrix(a.data, a.columns, np.arange(first, last + 1)))
        panel, lane = np.divmod(a.rows[rs] - first, LANES)
        yield rs, Matrix(scratch, panel * depth * LANES + lane, offsets((depth, LANES)))
