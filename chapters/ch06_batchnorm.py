# %% [markdown]
# # Chapter 6: batch normalization
#
# Careful first weights keep the signal at a good size. Why not simply force it to have that size?
# For each feature, take the mean $\mu$ and variance $\sigma^2$ over the mini-batch, and compute
#
# $$y = \gamma \, \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} + \beta$$
#
# The learnt $\gamma$ and $\beta$ let the network choose another size, if it finds one better.

# %%
import matplotlib.pyplot as plt
import numpy as np

from dlscratch import Trainer, seed
from dlscratch.backend import to_numpy
from dlscratch.cli import Chapter
from dlscratch.initializers import normal, ones, zeros
from dlscratch.layers import BatchNormalization
from dlscratch.models import MultiLayerNet
from dlscratch.training import DivergedError

chapter = Chapter("ch06_batchnorm", "epochs", "kernels", "data")
options = chapter.start()

# %% [markdown]
# ## By hand
#
# As long as $\sigma^2$ is well above $\epsilon$, the output is the same for any scale of the input.
# So the scale of the weights in the layer before hardly matters to the forward pass.

# %%
x = normal((64, 3), std=5) + 20
by_hand = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-6)

layer = BatchNormalization(gamma=ones(3), beta=zeros(3))
assert np.allclose(layer.forward(1000 * x), by_hand, atol=1e-4)
assert np.allclose(layer.forward(x), by_hand, atol=1e-4)

# %% [markdown]
# A single test image has no batch to be compared with. So the layer keeps running averages of
# $\mu$ and $\sigma^2$ while it trains, and uses those when `train_flg` is false.

# %%
layer = BatchNormalization(gamma=ones(3), beta=zeros(3))
for _ in range(100):
    layer.forward(normal((64, 3), std=5) + 20, train_flg=True)
print("running mean", to_numpy(layer.running_mean).round(1), "(the truth is 20)")
print("running variance", to_numpy(layer.running_var).round(1), "(the truth is 25)")

# %% [markdown]
# ## Across weight scales
#
# We train a network with four hidden layers from weights that range over three orders of
# magnitude, with and without batch normalization. A run whose loss overflows counts as guessing.

# %%
train, test = chapter.load_data()
pixels, classes = chapter.sizes
scales = [0.001, 0.1] if options.quick else [1, 0.3, 0.001, 0.003, 0.01, 0.03, 0.1]
accuracies: dict[str, dict[float, float]] = {"without": {}, "with": {}}
for scale in scales:
    for name, results in accuracies.items():
        seed(options.seed)
        net = MultiLayerNet(
            pixels, [100] * 4, classes, weight_init_std=scale, use_batchnorm=name == "with"
        )
        epochs = chapter.epochs(2, quick=6)
        trainer = Trainer(net, *train, *test, epochs, optimizer_param={"lr": 0.01}, verbose=False)
        try:
            trainer.train()
            results[scale] = trainer.test_acc_list[-1]
        except DivergedError:
            results[scale] = 1 / classes
        print(f"weights of {scale:<6} {name:8}batch norm: {results[scale]:.2%}")

# %% [markdown]
# Without it, only a narrow band learns at all, near He's 0.14 for layers of 100. With it, every
# scale learns. Large weights are slow, because a step of a given length turns them less; at 0.3,
# that even puts batch normalization behind.

# %%
figure, panel = plt.subplots(figsize=(7, 4.4))
for name, results in accuracies.items():
    percent = [100 * results[scale] for scale in sorted(scales)]
    panel.semilogx(sorted(scales), percent, "o-", label=f"{name} batch norm")
panel.set(title="The same short training from different first weights", ylim=(0, 100))
panel.set(xlabel="standard deviation of the first weights", ylabel="test accuracy (%)")
panel.legend()
chapter.save_figure("weight_scales", figure)
chapter.save_model(net)
chapter.finish(trainer, accuracies=accuracies)

# %% [markdown]
# ## Exercises
#
# 1. Look at the gradient of `b1` in a network with batch normalization. Why is it zero?
# 2. Train with `mini_batch_size=2`, under `--quick`. What goes wrong?
# 3. Find the highest learning rate that still works, with and without batch normalization.
