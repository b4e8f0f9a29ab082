"""Tuned stages for NVIDIA GPUs. Nothing in this package is public.

The arithmetic is in kernels/*.cu. A stage writes launches into a program, chain joins the stages,
and replay turns a whole training step into one CUDA graph.
"""

from dlscratch.fast.cuda.chain import Segment, fused_runs, is_tunable
from dlscratch.fast.cuda.device import PIECE_FLOATS, describe
from dlscratch.fast.cuda.losses import Loss
from dlscratch.fast.cuda.rehearsal import rehearse
from dlscratch.fast.cuda.stage import GradientBuffers
from dlscratch.fast.cuda.update import Update, is_writable_in_place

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
    "rehearse",
]
