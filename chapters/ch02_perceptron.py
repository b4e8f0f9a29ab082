# %% [markdown]
# # Chapter 2: the perceptron, and why one is not enough
#
# What is the simplest thing that can make a decision? Weigh each piece of evidence, add it up,
# and say yes if the total is positive:
#
# $$y = \begin{cases} 1 & \text{if } w_1 x_1 + w_2 x_2 + b > 0 \\ 0 & \text{otherwise} \end{cases}$$
#
# That is a perceptron. We will see which logic gates it can be, and which it cannot.

# %%
import functools
import itertools
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np

from dlscratch.backend import Array, to_numpy
from dlscratch.cli import Chapter
from dlscratch.functions import step_function

chapter = Chapter("ch02_perceptron")
chapter.start()

# %% [markdown]
# ## Three gates from one formula
#
# AND needs both inputs to outweigh its bias, and OR needs only one. NAND is AND with every sign
# turned round. Only the numbers differ, and later chapters will *learn* such numbers.

# %%
GATES = {"AND": (2, 2, -3), "OR": (2, 2, -1), "NAND": (-2, -2, 3)}
CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def perceptron(x1: float, x2: float, w1: float, w2: float, b: float) -> int:
    return 1 if w1 * x1 + w2 * x2 + b > 0 else 0


truth = {name: [perceptron(*x, *GATES[name]) for x in CORNERS] for name in GATES}
print("inputs", *CORNERS)
for name, outputs in truth.items():
    print(f"{name:6}", *(f"{y:^6}" for y in outputs))

# %% [markdown]
# With the inputs as rows of a matrix, one product answers all four cases, and the library's step
# function makes the decision.


# %%
def gate(name: str, x1: Array, x2: Array) -> Array:
    w1, w2, b = GATES[name]
    return step_function(np.stack([x1, x2], axis=-1) @ chapter.array([w1, w2]) + b)


x1, x2 = chapter.array(CORNERS).T
for name in GATES:
    assert to_numpy(gate(name, x1, x2)).tolist() == truth[name]

# %% [markdown]
# ## The gate that is missing
#
# Two inputs allow 16 truth tables. Let us try many weights and see which tables turn up.

# %%
found = {
    tuple(perceptron(*x, *weights) for x in CORNERS)
    for weights in itertools.product(range(-4, 5), repeat=3)
}
missing = sorted(set(itertools.product((0, 1), repeat=4)) - found)
print(f"{len(found)} tables found; missing: {missing}")

# %% [markdown]
# The two that are missing are XOR and its opposite, and no wider search would help. XOR needs
# $w_1 + b > 0$ and $w_2 + b > 0$, so $w_1 + w_2 + 2b > 0$. It also needs $b \le 0$ and
# $w_1 + w_2 + b \le 0$, so that same sum is at most 0.
#
# ## A second layer
#
# XOR means "at least one, and not both". That is a gate whose inputs are two other gates.


# %%
def xor(x1: Array, x2: Array) -> Array:
    return gate("AND", gate("OR", x1, x2), gate("NAND", x1, x2))


truth["XOR"] = [int(y) for y in to_numpy(xor(x1, x2))]
print("XOR   ", *(f"{y:^6}" for y in truth["XOR"]))

# %% [markdown]
# Now let the inputs be any numbers, and shade where each gate says 1. Notice that a single
# perceptron always cuts the plane along one straight line. Two layers cut out a band.

# %%
axis = np.linspace(-0.5, 1.5, 301)
plane = [chapter.array(values.ravel()) for values in np.meshgrid(axis, axis)]
figure, panels = plt.subplots(1, len(truth), figsize=(2.75 * len(truth), 3.7), sharey=True)
for panel, name in zip(panels, truth, strict=True):
    decide: Callable[..., Array] = xor if name == "XOR" else functools.partial(gate, name)
    answers = to_numpy(decide(*plane)).reshape(len(axis), -1)
    panel.contourf(axis, axis, answers, levels=[0.5, 1.5], colors=["lightsteelblue"])
    panel.contour(axis, axis, answers, levels=[0.5], colors=["tab:blue"])
    fills = ["black" if y else "white" for y in truth[name]]
    panel.scatter(*np.transpose(CORNERS), s=90, c=fills, edgecolors="black", zorder=3)
    panel.set(title=name, xlabel="$x_1$", xticks=[0, 1], yticks=[0, 1], aspect="equal")
panels[0].set_ylabel("$x_2$")
figure.suptitle("Where each gate says 1 (shaded, and the filled corners)")
chapter.save_figure("decision_lines", figure)
chapter.finish(truth=truth, missing=missing)

# %% [markdown]
# ## Exercises
#
# 1. Find weights for "$x_1$ and not $x_2$", and add it to `GATES`.
# 2. Multiply all three numbers of a gate by 10, then by -1. What happens to its line?
# 3. Build a two-layer gate that says 1 only inside a triangle. How many perceptrons does it take?
