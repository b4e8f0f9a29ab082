"""The one parallel loop: it runs a table of kernel calls on all cores.

What makes it fast: a whole pass costs one call from Python, and one thread pool owns the cores.
"""

import functools
import threading
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dlscratch.backend import Array
from dlscratch.fast.cpu.compiler import compile_cached, inline
from dlscratch.fast.cpu.machine import IS_X86
from dlscratch.fast.cpu.vectors import call_llvm

MAX_ARGUMENTS = 20

# Numba's fallback thread pool aborts the process if two Python threads enter it at once.
LOCK = threading.RLock()

_FLUSH_DENORMALS = 0x8040  # bits of x86's control register


def run(calls: Array, phases: Array) -> None:
    """Run the phases in order, and the workers of each phase side by side.

    calls: a row for each call: the kernel's address, then its arguments
    phases: a row for each phase: its number of workers, then the bounds of their rows in `calls`
    """
    with LOCK:
        _compiled_run()(calls, phases)


@functools.cache
def _compiled_run() -> Any:
    signature = types.void(types.int64[:, ::1], types.int64[:, ::1])
    return compile_cached(numba.njit, signature, _run, "run", parallel=True, nogil=True)


def _run(calls: Array, phases: Array) -> None:
    for phase in range(len(phases)):
        if phases[phase, 0] == 1:
            _work(calls, phases[phase, 1], phases[phase, 2])
        else:
            for worker in numba.prange(phases[phase, 0]):
                _work(calls, phases[phase, worker + 1], phases[phase, worker + 2])


@inline
def _work(calls: Array, start: int, stop: int) -> None:
    # Floats below 1e-38, which decaying averages reach late in training, are many times slower
    # on x86. They count as 0 while our kernels run.
    control = _read_control()
    _write_control(control | _FLUSH_DENORMALS)
    for row in range(start, stop):
        _call(calls, row)
    _write_control(control)


@intrinsic
def _call(_: Any, calls: Any, row: Any) -> Any:
    """Call the kernel of one row. Pointers travel as integers do, and spare ones are ignored."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word, width = ir.IntType(64), MAX_ARGUMENTS + 1
        table = context.make_array(calls)(context, builder, values[0]).data
        start = builder.gep(table, [builder.mul(values[1], word(width))])
        kernel, *arguments = (builder.load(builder.gep(start, [word(i)])) for i in range(width))
        function = ir.FunctionType(ir.VoidType(), [word] * MAX_ARGUMENTS)
        builder.call(builder.inttoptr(kernel, function.as_pointer()), arguments)

    return types.void(calls, types.int64), generate


def _exchange_control(builder: Any, instruction: str, value: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, value)
    if IS_X86:
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), pointer)
    return builder.load(slot)


@intrinsic
def _read_control(_: Any) -> Any:
    zero = ir.IntType(32)(0)
    return types.int32(), lambda c, builder, s, v: _exchange_control(builder, "stmxcsr", zero)


@intrinsic
def _write_control(_: Any, bits: Any) -> Any:
    return types.int32(types.int32), lambda c, b, s, v: _exchange_control(b, "ldmxcsr", v[0])
