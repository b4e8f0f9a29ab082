"""Speed, attached from outside: tuned kernels that answer to the textbook layers."""

from dlscratch.fast._plan import KernelError, Plan, accelerate

__all__ = ["KernelError", "Plan", "accelerate"]
