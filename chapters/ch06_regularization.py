# %% [markdown]
# # Chapter 6: overfitting, weight decay and dropout
#
# A large network can learn a small training set by heart, and that says little about new images.
# Can we make memorising harder than understanding? *Weight decay* charges for large weights:
#
# $$L' = L + \tfrac12 \lambda \sum W^2, \qquad
#   \frac{\partial L'}{\partial W} = \frac{\partial L}{\partial W} + \lambda W$$
#
# *Dropout* silences units at random, so that none can rely on a particular other one.

# %%
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from dlscratch import Trainer, seed
from dlscratch.backend import to_numpy
from dlscratch.cli import Chapter
from dlscratch.initializers import ones
from dlscratch.layers import Dropout
from dlscratch.models import MultiLayerNet

chapter = Chapter("ch06_regularization", "epochs", "kernels", "data")
options = chapter.start()
(x_train, t_train), test = chapter.load_data()
pixels, classes = chapter.sizes

# %% [markdown]
# ## Both by hand
#
# Weight decay is one more term in the gradient, which pulls each weight towards zero.

# %%
net = MultiLayerNet(pixels, [20], classes)
by_hand = net.gradient(x_train[:10], t_train[:10])["W1"] + 0.1 * net.params["W1"]
net.weight_decay_lambda = 0.1
assert np.allclose(by_hand, net.gradient(x_train[:10], t_train[:10])["W1"], atol=1e-6)

# %% [markdown]
# Dropout multiplies by a random mask while it trains. In evaluation it keeps every unit, and
# scales them by the share that was kept, so that the next layer gets the same amount on average.

# %%
x, dropout = ones((2000, 8)), Dropout(0.25)
by_hand = to_numpy(x) * (np.random.rand(*x.shape) >= 0.25)
for out in (dropout.forward(x, train_flg=True), dropout.forward(x, train_flg=False)):
    print(to_numpy(out[0]))
    assert np.isclose(float(out.mean()), by_hand.mean(), atol=0.03)

# %% [markdown]
# ## Overfitting on purpose
#
# We give a network of 270,000 weights only 1,000 images.

# %%
few = x_train[:1000], t_train[:1000]
remedies: dict[str, dict[str, Any]] = {
    "no remedy": {},
    "weight decay": {"weight_decay_lambda": 0.003},
    "dropout": {"use_dropout": True, "dropout_ratio": 0.5},
}
trainers = {}
test_losses: dict[str, list[float]] = {name: [] for name in remedies}
for name, remedy in remedies.items():
    seed(options.seed)
    net = MultiLayerNet(pixels, [256, 256], classes, **remedy)
    epochs = chapter.epochs(100, quick=10)
    trainers[name] = trainer = Trainer(
        net, *few, *test, epochs, 100, "Momentum", {"lr": 0.05}, verbose=False
    )
    for _ in range(epochs):
        for _ in range(trainer.iter_per_epoch):
            trainer.train_step()
        # Straight from the last layer, so that the charge for large weights is left out.
        test_losses[name].append(
            float(net.last_layer.forward(trainer.plan.predict(test[0]), test[1]))
        )
    print(f"{name:13} train {trainer.train_acc_list[-1]:.1%}, test {trainer.test_acc_list[-1]:.1%}")

# %% [markdown]
# All three end up knowing the training images by heart, and the remedies win back only a little of
# the gap. The lower row shows more. Left alone, the network's test loss turns and climbs: it grows
# ever surer of its answers, the wrong ones included. Weight decay stops that. Dropout gets more
# answers right, but grows overconfident too.

# %%
figure, panels = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey="row")
for (top, bottom), (name, trainer) in zip(panels.T, trainers.items(), strict=True):
    after = np.arange(1, trainer.epochs + 1)
    top.plot(after, 100 * np.array(trainer.train_acc_list), label="train")
    top.plot(after, 100 * np.array(trainer.test_acc_list), label="test")
    top.set(title=f"{name}: {trainer.test_acc_list[-1]:.1%} on the test set")
    bottom.plot(after, test_losses[name], color="tab:orange")
    bottom.set_xlabel("epoch")
final_losses = [losses[-1] for losses in test_losses.values()]
panels[1, 0].set_ylim(0.5 * min(final_losses), 1.5 * max(final_losses))
panels[0, 0].set_ylim(100 * trainer.test_acc_list[-1] - 10, 101)
panels[0, 0].set_ylabel("accuracy (%)")
panels[0, 0].legend()
panels[1, 0].set_ylabel("test loss, without the decay term")
chapter.save_figure("overfitting", figure)
chapter.save_model(net)
chapter.finish(
    trainer,
    accuracies={name: run.test_acc_list[-1] for name, run in trainers.items()},
    test_losses={name: losses[-1] for name, losses in test_losses.items()},
)

# %% [markdown]
# ## Exercises
#
# 1. Use 4,000 images instead, with no remedy. How does more data compare with these two?
# 2. Raise $\lambda$ tenfold, twice. What does *under*fitting look like?
# 3. Shuffle the 1,000 labels, so that there is nothing to understand. Which of the three
#    networks still reaches 100% on them?
