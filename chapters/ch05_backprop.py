# %% [markdown]
# # Chapter 5: backpropagation
#
# Nudging one weight at a time repeats nearly the same work thousands of times. Can we get every
# slope from a single pass? The chain rule says that we can. If a step turns $x$ into $y$, then
#
# $$\frac{\partial L}{\partial x} = \frac{\partial L}{\partial y} \frac{\partial y}{\partial x}$$
#
# so each step needs only its own slope, and the number that reaches it from the step after.

# %%
import time

import matplotlib.pyplot as plt
import numpy as np

from dlscratch import compare_gradients, plots
from dlscratch.backend import Array, synchronize, to_device
from dlscratch.cli import Chapter
from dlscratch.functions import softmax
from dlscratch.initializers import he, zeros
from dlscratch.layers import AddLayer, Affine, MulLayer, Relu, SoftmaxWithLoss
from dlscratch.models import TwoLayerNet
from dlscratch.network import Network

chapter = Chapter("ch05_backprop", "epochs", "data")
chapter.start()

# %% [markdown]
# ## A computational graph
#
# A taxi charges 3 a kilometre for 8 kilometres, plus 6 to start, and half as much again at night.
# We compute the fare from left to right, and then send a 1 back from the right. A sum passes on
# what it gets. A product scales it by the *other* input.

# %%
metered, with_start, at_night = MulLayer(), AddLayer(), MulLayer()
ride = metered.forward(3, 8)
by_day = with_start.forward(ride, 6)
fare = at_night.forward(by_day, 1.5)

dby_day, dsurcharge = at_night.backward(1)
dride, dstart = with_start.backward(dby_day)
dprice, ddistance = metered.backward(dride)
assert ddistance == (3 * 9 + 6) * 1.5 - fare  # just what one more kilometre costs

nodes = {  # name: (column, row, value, slope, the node that it feeds)
    "price": (0, 3, 3, dprice, "ride (x)"),
    "distance": (0, 1.5, 8, ddistance, "ride (x)"),
    "ride (x)": (1, 2.25, ride, dride, "by day (+)"),
    "start": (1, 0.75, 6, dstart, "by day (+)"),
    "by day (+)": (2, 1.5, by_day, dby_day, "fare (x)"),
    "surcharge": (2, 0, 1.5, dsurcharge, "fare (x)"),
    "fare (x)": (3, 0.75, fare, 1, ""),
}
figure, panel = plt.subplots(figsize=(8, 4))
for name, (column, row, value, slope, feeds) in nodes.items():
    box = {"boxstyle": "round", "facecolor": "aliceblue"}
    label = f"{name}\nvalue {value:g}\nslope {slope:g}"
    panel.text(column, row, label, ha="center", va="center", bbox=box)
    if feeds:
        arrow = {"arrowstyle": "->", "shrinkA": 40, "shrinkB": 40}
        panel.annotate("", nodes[feeds][:2], (column, row), arrowprops=arrow)
panel.set(
    xlim=(-0.4, 3.4), ylim=(-0.5, 3.5), title="Values flow right; the fare's slopes flow left"
)
panel.set_axis_off()
chapter.save_figure("graph", figure)

# %% [markdown]
# ## Layers are nodes that work on arrays
#
# For $Y = XW + b$, the rule for a product becomes
#
# $$dX = dY\,W^T, \qquad dW = X^T dY, \qquad db = \text{the sum of } dY\text{'s rows}$$
#
# ReLU lets the gradient through where it let the signal through. Softmax and cross-entropy
# together start things off with $(y - t) / N$: the mistake itself. Here is a whole network by hand.

# %%
(x_train, t_train), (x_test, t_test) = chapter.load_data()
pixels, classes = chapter.sizes  # 784 and 10, for MNIST
W1, b1, W2, b2 = he((pixels, 100)), zeros(100), he((100, classes)), zeros(classes)


def gradient_by_hand(x: Array, t: Array) -> dict[str, Array]:
    a1 = x @ W1 + b1
    z1 = np.maximum(a1, 0)
    y = softmax(z1 @ W2 + b2)

    one_hot = t.reshape(-1, 1) == to_device(np.arange(classes), chapter.device)
    da2 = (y - one_hot) / len(x)
    da1 = (da2 @ W2.T) * (a1 > 0)
    return {"W1": x.T @ da1, "b1": da1.sum(axis=0), "W2": z1.T @ da2, "b2": da2.sum(axis=0)}


layers, last_layer = [Affine(W1, b1), Relu(), Affine(W2, b2)], SoftmaxWithLoss()
net = Network(layers, last_layer)
net.info["input_shape"] = [pixels]  # saved with it, for `dlscratch predict`
x, t = x_train[:10], t_train[:10]
comparison = compare_gradients(gradient_by_hand(x, t), net.gradient(x, t))
assert comparison.ok, comparison

# %% [markdown]
# ## Is it right, and is it faster?
#
# Chapter 4's method is slow but hard to get wrong, which makes it the perfect test of this one.

# %%
small = TwoLayerNet(pixels, 2 if chapter.options.quick else 20, classes, weight_init_std="he")
small.gradient(x, t)  # once to warm up, so that the timing is fair
results, seconds = [], []
for method in (small.gradient, small.numerical_gradient):
    start = time.perf_counter()
    results.append(method(x, t))
    synchronize()
    seconds.append(time.perf_counter() - start)
report = compare_gradients(*results)
print(report)
print(f"backpropagation {1000 * seconds[0]:.2f} ms, numerical {1000 * seconds[1]:.0f} ms")

# %% [markdown]
# ## The training loop, written out
#
# This is all that training is: forward, backward, a small step. An *epoch* deals out the whole
# training set once, in a new order.

# %%
losses, train_accuracy, test_accuracy = [], [], []
for epoch in range(1, chapter.epochs(15, quick=3) + 1):
    order = to_device(np.random.permutation(len(x_train)), chapter.device)
    for first in range(0, len(order), 100):
        picked = order[first : first + 100]
        out = x_train[picked]
        for layer in net.layers.values():
            out = layer.forward(out)
        losses.append(float(last_layer.forward(out, t_train[picked])))

        dout = last_layer.backward()
        for layer in reversed(net.layers.values()):
            dout = layer.backward(dout)
            if isinstance(layer, Affine):
                layer.W -= 0.2 * layer.dW
                layer.b -= 0.2 * layer.db
    train_accuracy.append(net.accuracy(x_train, t_train))
    test_accuracy.append(net.accuracy(x_test, t_test))
    print(f"epoch {epoch}: train {train_accuracy[-1]:.2%}, test {test_accuracy[-1]:.2%}")

# %% [markdown]
# Notice how noisy single batches are, and that the test accuracy stops rising before the training
# accuracy does. From here on, `Trainer` runs this loop for us.

# %%
chapter.save_model(net)
chapter.save_figure("learning_curves", plots.learning_curves(losses, train_accuracy, test_accuracy))
history = {"train_loss": losses, "train_accuracy": train_accuracy, "test_accuracy": test_accuracy}
chapter.finish(test_accuracy=test_accuracy[-1], history=history, gradients_agree=report.ok)

# %% [markdown]
# ## Exercises
#
# 1. Add a tip of 10% to the taxi's graph. Predict every slope before you run it.
# 2. Leave out `* (a1 > 0)` in `gradient_by_hand`, and read the comparison that stops the lesson.
#    Which tensors are wrong, and why only those?
# 3. Start `W1` and `W2` at zero. Use the three formulas to explain what the training then does.
