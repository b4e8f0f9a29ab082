# %% [markdown]
# # Chapter 6: where the weights start
#
# The first weights are random, but how large should they be? A unit adds up $n$ inputs, each times
# a weight of standard deviation $\sigma$, so the size of the signal is multiplied by
#
# $$\sigma \sqrt{n}$$
#
# in every layer. Unless that is close to 1, a deep network's signal explodes or dies away. Xavier's
# rule is therefore $\sigma = \sqrt{1/n}$. ReLU drops half of the signal's power, and He's rule,
# $\sigma = \sqrt{2/n}$, makes up for it.

# %%
import matplotlib.pyplot as plt
import numpy as np

from dlscratch import Trainer, plots, seed
from dlscratch.backend import to_numpy
from dlscratch.cli import Chapter
from dlscratch.functions import relu, tanh
from dlscratch.initializers import he, normal, xavier
from dlscratch.models import MultiLayerNet

chapter = Chapter("ch06_initialization", "epochs", "kernels", "data")
options = chapter.start()

n = 200
for rule, sigma in ((xavier, np.sqrt(1 / n)), (he, np.sqrt(2 / n))):
    assert np.isclose(to_numpy(rule((n, n))).std(), sigma, rtol=0.02)

# %% [markdown]
# ## Watching the signal
#
# We send noise through ten untrained layers, and draw a histogram of some of their outputs.
#
# Large weights pin tanh at -1 and 1, where its slope is nearly 0 and no gradient passes. Small
# weights squeeze everything to 0, and a layer whose inputs are 0 has no gradient for its weights.
# With ReLU, compare the last two rows: only He's rule keeps the spread from layer to layer.

# %%
settings = {
    "tanh, 0.5": (tanh, 0.5),
    "tanh, 0.02": (tanh, 0.02),
    "tanh, Xavier": (tanh, np.sqrt(1 / n)),
    "ReLU, Xavier": (relu, np.sqrt(1 / n)),
    "ReLU, He": (relu, np.sqrt(2 / n)),
}
shown = (1, 2, 4, 10)
figure, panels = plt.subplots(len(settings), len(shown), figsize=(10, 8), sharex="row")
spreads = {}
for row, (name, (activation, sigma)) in zip(panels, settings.items(), strict=True):
    z = normal((500, n), std=1)
    for depth in range(1, 11):
        z = activation(z @ normal((n, n), std=sigma))
        if depth in shown:
            values, panel = to_numpy(z).ravel(), row[shown.index(depth)]
            limits = (0, 3) if activation is relu else (-1, 1)
            panel.hist(values[values != 0], bins=41, range=limits)  # ReLU's zeros would dwarf all
            panel.set_title(f"layer {depth}: spread {values.std():.2g}", size=10)
            panel.set_yticks([])
    row[0].set_ylabel(name)
    spreads[name] = values.std()
figure.suptitle("How often each output occurs, leaving out exact zeros")
figure.supxlabel("output")
chapter.save_figure("activations", figure)

# %% [markdown]
# ## Does it matter for learning?
#
# Here are three copies of a network with six hidden ReLU layers. Notice that the one with weights
# of 0.01 stays at a loss of $\log 10 = 2.3$, which is pure guessing.

# %%
train, test = chapter.load_data()
pixels, classes = chapter.sizes
figure, panel = plt.subplots(figsize=(7, 4.4))
accuracies = {}
for scale in (0.01, "Xavier", "He"):
    seed(options.seed)
    net = MultiLayerNet(pixels, [100] * 6, classes, weight_init_std=scale)
    trainer = Trainer(net, *train, *test, chapter.epochs(4, quick=3), verbose=False)
    trainer.train()
    accuracies[scale] = trainer.test_acc_list[-1]
    print(f"{scale!s:7} test accuracy {accuracies[scale]:.2%}")
    panel.plot(plots.running_mean(trainer.train_loss_list, 30), label=str(scale))
panel.set(title="Training loss under SGD, mean of 30 steps", xlabel="step", ylabel="loss")
panel.legend(title="first weights")
chapter.save_figure("mnist", figure)
chapter.save_model(net)
chapter.finish(trainer, accuracies=accuracies, spreads=spreads)

# %% [markdown]
# ## Exercises
#
# 1. From the formula, predict the spread after ten ReLU layers with Xavier's rule, relative to
#    He's. Compare it with the figure.
# 2. Give every weight the *same* value, of the right size. Why does that fail?
# 3. How few hidden layers must the network have before weights of 0.01 work?
