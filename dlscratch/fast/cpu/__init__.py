"""Tuned stages for the CPU, written with Numba. Nothing in this package is public.

Read from the bottom up: vectors and program are the machinery, product is the building block,
a file for each kind of layer writes its kernel calls, and chain joins them.
"""

from dlscratch.fast.cpu.chain import fused_runs, is_tunable
from dlscratch.fast.cpu.losses import Loss
from dlscratch.fast.cpu.machine import PIECE_FLOATS, describe
from dlscratch.fast.cpu.segment import Segment
from dlscratch.fast.cpu.stage import GradientBuffers
from dlscratch.fast.cpu.update import Update, is_writable_in_place

__all__ = [
    "PIECE_FLOATS",
    "GradientBuffers",
    "Loss",
    "Segment",
    "Update",
    "describe",
    "fused_runs",
    "is_tunable",
    "is_writable_in_place",
]
