# %% [markdown]
# # Chapter 7: convolution and pooling
#
# How can a layer find a pattern wherever it is in an image? Lay a small filter $W$ on the image,
# multiply and add, move it along by the *stride* $s$, and do it again:
#
# $$y_{f,i,j} = b_f + \sum_{c,p,q} W_{f,c,p,q} \; x_{c,\; is+p,\; js+q}$$
#
# The output is a map of where the image resembles the filter.

# %%
import time

import matplotlib.pyplot as plt
import numpy as np

from dlscratch.backend import Array, array_module, synchronize, to_numpy
from dlscratch.cli import Chapter
from dlscratch.functions import relu
from dlscratch.initializers import normal
from dlscratch.layers import Convolution, Pooling, im2col

chapter = Chapter("ch07_convolution")
options = chapter.start()
(images, _labels), _test = chapter.load_data(flatten=False)

# %% [markdown]
# ## As loops
#
# This is the formula, with $b = 0$. *Padding* frames the image with zeros first, so that the
# filter can be centred on the edge pixels too.


# %%
def convolve_by_loops(x: Array, W: Array, stride: int, pad: int) -> Array:
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    FN, _, FH, FW = W.shape
    OH, OW = (x.shape[2] - FH) // stride + 1, (x.shape[3] - FW) // stride + 1
    y = array_module(x).zeros((len(x), FN, OH, OW), dtype=x.dtype)
    for n, f, i, j in np.ndindex(y.shape):
        patch = x[n, :, i * stride : i * stride + FH, j * stride : j * stride + FW]
        y[n, f, i, j] = (patch * W[f]).sum()
    return y


# %% [markdown]
# A side of $H$ pixels becomes $\lfloor (H + 2\,\text{pad} - F) / s \rfloor + 1$. Notice that a pad
# of 2 keeps the size under a 5x5 filter, and that a stride of 2 halves it.

# %%
W, shapes = normal((2, 1, 5, 5), std=1), []
for stride, pad in [(1, 0), (1, 2), (2, 2), (3, 0)]:
    y = Convolution(W, 0, stride, pad).forward(images[:1])
    assert np.allclose(convolve_by_loops(images[:1], W, stride, pad), y, atol=1e-4)
    shapes.append(y.shape[2:])
    print(f"stride {stride}, pad {pad}: 28x28 becomes {y.shape[2]}x{y.shape[3]}")

# %% [markdown]
# ## As one matrix product
#
# Every output is a dot product of a patch with a filter. So `im2col` copies each patch into a row
# of a matrix, and then a single product does them all. Here it is on a tiny image.

# %%
tiny = chapter.array(np.arange(1, 10).reshape(1, 1, 3, 3))
print(to_numpy(tiny[0, 0]), to_numpy(im2col(tiny, 2, 2)), sep="\nbecomes\n")

# %% [markdown]
# It needs no loop over patches. Read the matrix by columns: the first is the image without its last
# row and column, and each other one is that slice moved along. So one slice for each cell of the
# filter will do. `layers/_windows.py` makes the same slices, with a stride and padding.

# %%
cells = [tiny[0, 0, p : p + 2, q : q + 2].ravel() for p in range(2) for q in range(2)]
assert np.allclose(np.stack(cells, axis=1), im2col(tiny, 2, 2))


def convolve_by_im2col(x: Array, W: Array, stride: int, pad: int) -> Array:
    FN, _, FH, FW = W.shape
    rows = im2col(x, FH, FW, stride, pad) @ W.reshape(FN, -1).T
    OH = (x.shape[2] + 2 * pad - FH) // stride + 1
    return rows.reshape(len(x), OH, -1, FN).transpose(0, 3, 1, 2)


# %% [markdown]
# The copy takes up to 25 times the memory for a 5x5 filter. See what it buys.

# %%
batch, outputs, seconds = images[: 4 if options.quick else 100], [], []
for convolve in (convolve_by_loops, convolve_by_im2col):
    start = time.perf_counter()
    outputs.append(convolve(batch, W, 1, 0))
    synchronize()
    seconds.append(time.perf_counter() - start)
    print(f"{convolve.__name__:19} {1000 * seconds[-1]:7.1f} ms")
assert np.allclose(outputs[0], outputs[1], atol=1e-4)

# %% [markdown]
# ## Pooling
#
# Max pooling keeps the largest value in each 2x2 block. It says that a pattern is present and
# forgets exactly where, and it leaves a quarter of the numbers for the next layer.

# %%
by_hand = batch.reshape(-1, 1, 14, 2, 14, 2).max(axis=(3, 5))
assert np.allclose(by_hand, Pooling(2, 2, stride=2).forward(batch))

# %% [markdown]
# ## What filters see
#
# These four are made by hand. Red is positive and blue negative. Notice that each edge filter
# answers to one side of a stroke in red and to the other in blue, and ignores strokes that run
# the other way. After ReLU and pooling, a coarse map of "an edge like this is near here" is left.

# %%
edge = np.array([[-1, 0, 1]] * 3)
filters = {
    "upright edges": edge,
    "level edges": edge.T,
    "slanting edges": np.array([[-1, -1, 0], [-1, 0, 1], [0, 1, 1]]),
    "blur": np.full((3, 3), 1 / 9),
}
bank = chapter.array(list(filters.values())).reshape(-1, 1, 3, 3)
digit = images[2:3]
maps = Convolution(bank, 0, pad=1).forward(digit)
pooled = Pooling(2, 2).forward(relu(maps))

figure, panels = plt.subplots(4, 4, figsize=(8, 8))
for f, (row, name) in enumerate(zip(panels, filters, strict=True)):
    for panel, picture in zip(
        row, [digit[0, 0], bank[f, 0], maps[0, f], pooled[0, f]], strict=True
    ):
        limit = float(np.abs(picture).max())
        panel.imshow(to_numpy(picture), cmap="RdBu_r", vmin=-limit, vmax=limit)
        panel.set(xticks=[], yticks=[])
    row[0].set_ylabel(name)
for panel, title in zip(panels[0], ["image", "filter", "convolved", "ReLU, pooled"], strict=True):
    panel.set_title(title)
chapter.save_figure("filters", figure)
chapter.finish(shapes=shapes, im2col_speedup=seconds[0] / seconds[1])

# %% [markdown]
# ## Exercises
#
# 1. Design a 3x3 filter that moves the image one pixel to the left.
# 2. How many pixels of the image can one output see after two 3x3 convolutions? Compare the number
#    of weights with that of one filter that sees as many.
# 3. Shift the digit by one pixel. Which changes more, the convolved map or the pooled one?
