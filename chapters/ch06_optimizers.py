# %% [markdown]
# # Chapter 6: better ways downhill
#
# The gradient points down the steepest slope, and that is seldom towards the minimum. In a long,
# narrow valley, plain descent bounces between the walls and creeps along the floor. Can the
# earlier gradients tell us a better direction?
#
# $$\text{Momentum:}\quad v \leftarrow \alpha v - \eta g, \quad w \leftarrow w + v$$
#
# $$\text{AdaGrad:}\quad h \leftarrow h + g^2, \quad w \leftarrow w - \eta g / \sqrt{h}$$
#
# The first lets the bounces cancel and the creeping add up. The second gives each weight a rate
# of its own, lower where the gradients have been large. Adam does both.

# %%
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from dlscratch import Trainer, plots, seed
from dlscratch.backend import Array, to_numpy
from dlscratch.cli import Chapter
from dlscratch.models import MultiLayerNet
from dlscratch.optimizers import SGD, AdaGrad, Adam, Momentum

chapter = Chapter("ch06_optimizers", "epochs", "kernels", "data")
options = chapter.start()

# %% [markdown]
# ## In a valley
#
# Our valley is $f = \tfrac12 (w_0^2 + 30 w_1^2)$, or $\tfrac12 w^T A w$, so its gradient is $Aw$.
# An optimizer is an object that remembers $v$ or $h$ between calls of `update`.

# %%
A, start = chapter.array([[1, 0], [0, 30]]), chapter.array([-8, 1.5])


def path_of(optimizer: Any, steps: int = 25) -> Array:
    params, path = {"w": start.copy()}, [start]
    for _ in range(steps):
        optimizer.update(params, {"w": A @ params["w"]})
        path.append(params["w"].copy())
    return np.stack(path)


w, v = start, 0 * start
for _ in range(25):
    v = 0.7 * v - 0.04 * (A @ w)
    w = w + v
assert np.allclose(w, path_of(Momentum(lr=0.04, momentum=0.7))[-1])

# %% [markdown]
# Notice SGD's zigzag: a rate above 2/30 would throw it out of the valley, so it cannot go faster.
# AdaGrad and Adam set off diagonally, as if the valley were round.

# %%
left, top = to_numpy(start) * [1.1, 1.3]
grid = np.stack(np.meshgrid(np.linspace(left, -left / 3, 99), np.linspace(-top, top, 99)), axis=-1)
height = (grid @ to_numpy(A) * grid).sum(axis=-1) / 2
figure, panels = plt.subplots(2, 2, figsize=(10, 5.5), sharex=True, sharey=True)
distances = {}
walkers = [SGD(0.062), Momentum(0.04, momentum=0.7), AdaGrad(2), Adam(0.5)]
for panel, walker in zip(panels.flat, walkers, strict=True):
    name, path = type(walker).__name__, to_numpy(path_of(walker))
    distances[name] = np.linalg.norm(path[-1])
    panel.contour(grid[..., 0], grid[..., 1], np.sqrt(height), colors="lightgrey")
    panel.plot(*path.T, "o-", markersize=3)
    panel.plot(0, 0, "r+", markersize=12)
    panel.set(
        title=f"{name}: {distances[name]:.2f} from the minimum", xlabel="$w_0$", ylabel="$w_1$"
    )
    panel.label_outer()
chapter.save_figure("paths", figure)

# %% [markdown]
# ## On MNIST
#
# Each optimizer gets its default rate, the same starting weights and the same batches.

# %%
train, test = chapter.load_data()
pixels, classes = chapter.sizes
figure, panel = plt.subplots(figsize=(7, 4.4))
accuracies = {}
for name in ("SGD", "Momentum", "AdaGrad", "RMSprop", "Adam"):
    seed(options.seed)
    net = MultiLayerNet(pixels, [100, 100, 100], classes)
    trainer = Trainer(net, *train, *test, chapter.epochs(4), optimizer=name, verbose=False)
    trainer.train()
    accuracies[name] = trainer.test_acc_list[-1]
    print(f"{name:9} test accuracy {accuracies[name]:.2%}")
    panel.plot(plots.running_mean(trainer.train_loss_list, 50), label=name)
panel.set(title="Training loss, mean of 50 steps", xlabel="step", ylabel="loss", yscale="log")
panel.legend()
chapter.save_figure("mnist", figure)

# %% [markdown]
# SGD is far behind, but be fair to it: with $\alpha = 0.9$, momentum's steps add up to ten times
# as long. RMSprop's default rate is too high here, as its leap at the start shows. The real appeal
# of Adam is that its default rate is about right for most networks.

# %%
chapter.save_model(net)
chapter.finish(trainer, accuracies=accuracies, distances=distances)

# %% [markdown]
# ## Exercises
#
# 1. On MNIST, give SGD `optimizer_param={"lr": 0.1}`. How much of the gap is left?
# 2. With a matrix `R` that turns by 45 degrees, set `A, start = R @ A @ R.T, R @ start`. Which
#    optimizers' paths just turn with the valley, and which lose their edge?
# 3. AdaGrad's $h$ only ever grows. What does that do to a long run, and how does RMSprop, in
#    `dlscratch/optimizers.py`, avoid it?
