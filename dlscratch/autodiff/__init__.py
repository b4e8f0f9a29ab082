"""Gradients of ordinary NumPy code (chapter 5).

Read in this order: _tracer (seeing each call), _rules (a derivative for each), _reverse (the
sweep). _numpy writes NumPy's many functions in terms of the few that have rules.
"""

from dlscratch.autodiff import _numpy  # noqa: F401  (it fills the tracer's table)
from dlscratch.autodiff._lift import lift
from dlscratch.autodiff._reverse import grad, value_and_grad
from dlscratch.autodiff._tracer import TracingError

__all__ = ["TracingError", "grad", "lift", "value_and_grad"]
