// What the kernels that `jit` generates may call, besides CUDA's own mathematics.

#include "common.cuh"

template <class Real>
DEVICE Real maximum(Real a, Real b) { return a > b || a != a ? a : b; }

template <class Real>
DEVICE Real minimum(Real a, Real b) { return a < b || a != a ? a : b; }

template <class Value>
DEVICE Value choose(bool condition, Value a, Value b) { return condition ? a : b; }

