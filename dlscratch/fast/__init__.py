"""Speed, attached from outside: tuned kernels that answer to the textbook code.

Start at _plan, which chooses between _textbook and _tuned. The stages are in cpu/ and cuda/.
"""

from dlscratch.fast._availability import KernelError
from dlscratch.fast._plan import Plan, accelerate
from dlscratch.fast.fusion.function import jit

__all__ = ["KernelError", "Plan", "accelerate", "jit"]
