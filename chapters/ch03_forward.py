# %% [markdown]
# # Chapter 3: the forward pass of a neural network
#
# Suppose that somebody hands us good weights. What does it take to read a handwritten digit with
# them? Only this, once for each layer:
#
# $$a = xW + b, \qquad z = h(a)$$
#
# It is a row of perceptrons, with the abrupt step replaced by an *activation function* $h$.

# %%
import time

import matplotlib.pyplot as plt
import numpy as np

from dlscratch import plots
from dlscratch.backend import Array, synchronize, to_device, to_numpy
from dlscratch.cli import Chapter
from dlscratch.functions import elu, relu, sigmoid, softmax, step_function, tanh
from dlscratch.models import MultiLayerNet

chapter = Chapter("ch03_forward")
chapter.start()

# %% [markdown]
# ## Activations
#
# Without $h$, two layers would be one, because $(xW_1)W_2 = x(W_1W_2)$. Any bend will stop that.
# Notice that all but the step have a slope somewhere: chapter 4 will need it in order to learn.

# %%
a = chapter.array(np.linspace(-4, 4, 401))
assert np.allclose(1 / (1 + np.exp(-a)), sigmoid(a))

figure, panels = plt.subplots(1, 5, figsize=(12, 2.7), sharey=True)
for panel, h in zip(panels, [step_function, sigmoid, tanh, relu, elu], strict=True):
    panel.plot(to_numpy(a), to_numpy(h(a)))
    panel.set(title=h.__name__, xlabel="a", ylim=(-1.3, 2.5))
    panel.grid(alpha=0.3)
panels[0].set_ylabel("h(a)")
chapter.save_figure("activations", figure)

# %% [markdown]
# ## From scores to probabilities
#
# The last layer gives a score for each class. Softmax makes them positive and sum to 1:
#
# $$y_k = \frac{e^{a_k}}{\sum_i e^{a_i}}$$
#
# Written just like that, it fails on large scores, because $e^{800}$ is beyond any float.


# %%
def naive_softmax(a: Array) -> Array:
    return np.exp(a) / np.exp(a).sum()


scores = chapter.array([1, 3, 2])
with np.errstate(all="ignore"):
    print("naive, small scores:", to_numpy(naive_softmax(scores)).round(3))
    print("naive, plus 800:    ", to_numpy(naive_softmax(scores + 800)))
print("library, plus 800:  ", to_numpy(softmax(scores + 800)).round(3))

# %% [markdown]
# Adding a constant to every score multiplies top and bottom by the same factor, so it changes
# nothing. The library uses that freedom to subtract the largest score first.

# %%
assert np.allclose(softmax(scores + 800), naive_softmax(scores))

# %% [markdown]
# ## Reading digits
#
# An image is 784 numbers. The shipped weights take them to 48, then 32, then 10 scores.

# %%
_, (x_test, t_test) = chapter.load_data()
with np.load(chapter.shipped_weights("ch03_mlp.npz")) as file:
    W1, W2, W3 = (to_device(file[f"W{i}"], chapter.device) for i in (1, 2, 3))
    b1, b2, b3 = (to_device(file[f"b{i}"], chapter.device) for i in (1, 2, 3))


def scores_of(x: Array) -> Array:
    z1 = sigmoid(x @ W1 + b1)
    z2 = sigmoid(z1 @ W2 + b2)
    return z2 @ W3 + b3


def predict(x: Array) -> Array:
    return softmax(scores_of(x))


net = MultiLayerNet(784, [48, 32], 10, activation="sigmoid")
net.load_params(chapter.shipped_weights("ch03_mlp.npz"))
assert np.allclose(predict(x_test), softmax(net.predict(x_test)), atol=1e-5)

y = to_numpy(predict(x_test[:20]))
titles = [f"{row.argmax()} ({row.max():.0%})" for row in y]
figure = plots.images(list(x_test[:20].reshape(-1, 28, 28)), titles)
figure.suptitle("The first test images, with the answer and its probability")
chapter.save_figure("predictions", figure)

# %% [markdown]
# ## One by one, or in batches
#
# Stack 100 images as the rows of `x`, and the same three lines read them all. The arithmetic is
# the same, but Python's overhead is paid once and each weight is fetched once for all the rows.

# %%
seconds = {}
for batch_size in (1, 100):
    start = time.perf_counter()
    starts = range(0, len(x_test), batch_size)
    answers = np.concatenate([predict(x_test[i : i + batch_size]).argmax(axis=1) for i in starts])
    synchronize()  # a GPU may still be working when Python gets here
    seconds[batch_size] = time.perf_counter() - start
    accuracy = float((answers == t_test).mean())
    print(f"batches of {batch_size:3}: {accuracy:.2%} right in {seconds[batch_size]:.3f} s")
chapter.finish(test_accuracy=accuracy, batch_speedup=seconds[1] / seconds[100])

# %% [markdown]
# ## Exercises
#
# 1. In the last loop, use `scores_of` in place of `predict`. Why do the answers stay the same?
# 2. Feed in `1 - x_test`, which is dark ink on light paper. What does the accuracy tell you about
#    what the network has learnt?
# 3. Time batches of 10, 1,000 and 10,000 as well. Where does the gain stop?
