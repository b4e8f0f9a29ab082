# %% [markdown]
# # Chapter 8: where the time goes
#
# Why is one way of computing a thing ten times as fast as another, with the same arithmetic? Each
# call has a fixed cost, and then waits for whichever is slower, the arithmetic or the memory:
#
# $$\text{time} \approx \text{overhead} + \max\left(\frac{\text{operations}}{\text{their rate}},\;
#   \frac{\text{bytes moved}}{\text{bandwidth}}\right)$$
#
# We will meet each term. The figures depend on your machine, so close other programs first.

# %%
import functools
import time

import numpy as np

from dlscratch import bench, jit
from dlscratch.backend import Array, synchronize, to_device, to_numpy
from dlscratch.cli import Chapter

chapter = Chapter("ch08_speed", "kernels")
options = chapter.start()
size, seconds = (20_000, 0.02) if options.quick else (2_000_000, 1)
on_host = np.random.randn(size).astype(np.float32)
x = to_device(on_host, chapter.device)
results = {}

# %% [markdown]
# ## Timing without fooling yourself
#
# A first call may compile or fill caches, and any one call may be interrupted. A GPU even returns
# before it has started. So we warm up, repeat, wait for the device, and take the median.


# %%
def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


fused, times = jit(gelu), []
for _ in range(8):
    start = time.perf_counter()
    fused(x)
    synchronize()
    times.append(time.perf_counter() - start)
print("eight calls, in ms:", *(f"{1000 * one:.2f}" for one in times))

# %% [markdown]
# `bench.compare` does all that, lets the contenders take turns, and checks their results against
# each other, since a wrong answer can be as fast as you like.
#
# ## Overhead and transfers
#
# Small pieces pay the fixed cost again and again. And a GPU has its own memory, behind a cable far
# slower than that memory: data that must cross for every operation can cost more than it saves.


# %%
def in_pieces() -> Array:
    return np.concatenate([gelu(x[start : start + 500]) for start in range(0, size, 500)])


def there_and_back() -> Array:
    return to_numpy(gelu(to_device(on_host, chapter.device)))


is_gpu = chapter.device != "cpu"
results["Overhead and transfers"] = bench.compare(
    {
        "all at once": lambda: gelu(x),
        "500 values at a time": in_pieces,
        "copied to the GPU and back": there_and_back if is_gpu else "needs --device gpu",
    },
    seconds,
)
print(bench.table(results["Overhead and transfers"]))

# %% [markdown]
# ## Fusion
#
# `gelu` is nine operations, and each writes a whole array for the next to read. `jit` traces the
# function and writes one loop, which takes each value through all nine while it is in a register.
# Read the loop, and notice the column of memory in the table.

# %%
assert np.allclose(fused(x), gelu(x), atol=1e-5)
print(fused.source(x))
jobs = {"an array for each step": lambda: gelu(x), f"jit: {fused.explain(x)}": lambda: fused(x)}
results["Fusion"] = bench.compare(jobs, seconds)
print(bench.table(results["Fusion"]))

# %% [markdown]
# ## Precision
#
# Half the bits means half the bytes, and twice as many values in a vector register. So float32
# takes about half the time of float64, and on most GPUs far less. Training does not miss the
# digits: a mini-batch's gradient is only an estimate anyway. But float16 is fast only where the
# hardware and the library both support it, and NumPy has to convert every value.

# %%
side = 64 if options.quick else 400
exact = np.random.rand(side, side)
matrices = {
    dtype: to_device(exact.astype(dtype), chapter.device)
    for dtype in ("float64", "float32", "float16")
}
products = {dtype: functools.partial(np.matmul, a, a) for dtype, a in matrices.items()}
results["Precision: a matrix product"] = bench.compare(products, seconds, tolerance=0.01)
print(bench.table(results["Precision: a matrix product"], flops=2 * side**3))

errors = {
    dtype: np.abs(to_numpy(job()) / (exact @ exact) - 1).max() for dtype, job in products.items()
}
print("largest relative error:", *(f"{dtype} {error:.0e} " for dtype, error in errors.items()))

chapter.save_figure("timings", bench.draw(results))
agree = all(timing.agrees for timings in results.values() for timing in timings)
chapter.finish(errors=errors, results_agree=agree, tuned="kernel" in fused.explain(x))

# %% [markdown]
# ## Exercises
#
# 1. Time `x + 1` for sizes from 100 to 100,000,000. Read the overhead and the bandwidth off the
#    result. Can you see where the array stops fitting in the cache?
# 2. Put `jit` around the matrix product. Why does it gain nothing?
# 3. Run `dlscratch bench matmul`. From which size is arithmetic the limit, and not overhead?
