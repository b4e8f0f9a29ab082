"""What the kernels need to know about this CPU."""

import os
import platform

import llvmlite.binding
import numba

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def features() -> set[str]:
    """Return the instruction sets that Numba will compile for, such as "avx2"."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        try:
            listed = llvmlite.binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask every operating system
            listed = ""
    return {name[1:] for name in listed.split(",") if name.startswith("+")}


def lanes_for(is_x86: bool, features: set[str]) -> int:
    """Return how many floats a Vector holds.

    A product keeps six Vectors of sums in registers. Two registers to a Vector make that 12 of
    x86's 16 or 32; NEON has 32 narrow ones, so four to a Vector make it 24.
    """
    if "avx512f" in features:
        return 32
    return 16 if "avx" in features or not is_x86 else 8


LANES = lanes_for(IS_X86, features())
PIECE_FLOATS = 2**17  # evaluation takes this many input values at once, to stay in the cache

_OMP_LIMIT = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]


def thread_count() -> int:
    """Follow NUMBA_NUM_THREADS, numba.set_num_threads and OMP_NUM_THREADS, whichever is lowest."""
    threads = numba.get_num_threads()
    return min(threads, int(_OMP_LIMIT) or threads) if _OMP_LIMIT.isdecimal() else threads


def describe() -> str:
    threads = thread_count()
    return f"tuned CPU kernels ({threads} thread{'s' * (threads > 1)}, {LANES} floats wide)"
