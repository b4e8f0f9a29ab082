"""A whole matrix product, shared among the cores.

What makes it fast: the cores split the longest dimension, and each packs a cache-sized block
just before it multiplies by it.
"""

from collections.abc import Iterator

import numpy as np

from dlscratch.backend import Array
from dlscratch.fast.cpu import streaming
from dlscratch.fast.cpu.machine import LANES
from dlscratch.fast.cpu.packing import new_panels, pack
from dlscratch.fast.cpu.primitives import sum_rows
from dlscratch.fast.cpu.product import BLOCK_FLOATS, PANEL_DEPTH, TILE_ROWS, Matrix, multiply
from dlscratch.fast.cpu.program import Program, Worker, blocks, buffer, length
from dlscratch.fast.cpu.tensor import offsets, padded

_PAGE_FLOATS = 1024


def matmul(
    program: Program, c: Matrix, a: Matrix, b: Matrix, bias: Array | None = None, relu: bool = False
) -> None:
    """c = a b + bias on all cores, which share the longest of the three dimensions.

    With `relu`, the bias or a long depth, c.data must be a contiguous (rows, padded columns).
    """
    rows, depth, columns = len(a.rows), len(a.columns), len(b.columns)
    is_padded = c.data.shape == (rows, padded(columns)) and np.all(np.diff(c.rows) > 0)
    # A stream runs best along whole rows of b, so then the cores share the depth in any case.
    if is_padded and (depth > max(rows, columns) or streaming.pays_off(c, a, b)):
        shares = program.split(depth, max(rows, TILE_ROWS) * padded(columns))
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
    if streaming.pays_off(c, a, b):
        return streaming.multiply(worker, c, a, b, bias, relu)
    depth = len(b.rows)
    depth_blocks = blocks(slice(0, depth), PANEL_DEPTH)
    deepest = max(map(length, depth_blocks))
    column_blocks = blocks(slice(0, len(b.columns)), BLOCK_FLOATS // deepest, unit=LANES)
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
    row_blocks = blocks(slice(0, rows), BLOCK_FLOATS // 2 // depth, unit=TILE_ROWS)
    scratch = new_panels(depth, max(np.ptp(a.rows[rs]) + 1 for rs in row_blocks))
    for rs in row_blocks:
        first, last = a.rows[rs][[0, -1]]
        pack(worker, scratch, Matrix(a.data, a.columns, np.arange(first, last + 1)))
        panel, lane = np.divmod(a.rows[rs] - first, LANES)
        yield rs, Matrix(scratch, panel * depth * LANES + lane, offsets((depth, LANES)))
