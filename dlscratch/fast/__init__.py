"""Speed, attached from outside: tuned kernels that answer to the textbook code."""

from dlscratch.fast._plan import KernelError, Plan, accelerate
from dlscratch.fast.fusion.function import jit

__all__ = ["KernelError", "Plan", "accelerate", "jit"]
