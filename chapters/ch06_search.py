# %% [markdown]
# # Chapter 6: searching for hyperparameters
#
# Gradient descent finds the weights, but who finds the learning rate and the weight decay? We do,
# by trying. Only their order of magnitude matters much, so we draw the *exponent* at random:
#
# $$\eta = 10^{\,U(-4,\,0)}, \qquad \lambda = 10^{\,U(-7,\,-1)}$$
#
# Sixty random trials test sixty values of each. A 6x10 grid would test only six and ten.

# %%
import matplotlib.pyplot as plt
import numpy as np

from dlscratch import Trainer
from dlscratch.backend import to_device
from dlscratch.cli import Chapter, positive_int
from dlscratch.models import MultiLayerNet
from dlscratch.training import DivergedError

chapter = Chapter("ch06_search", "epochs", "kernels", "data")
chapter.add_argument("--trials", type=positive_int, help="(default: 60)")
options = chapter.start()

# %% [markdown]
# ## A third set of data
#
# If we chose by test accuracy, we would be fitting the test set, and its verdict would flatter
# us. So we set some training images aside as a *validation* set. To keep the trials short, each
# trains on a part of the rest.

# %%
(x, t), (x_test, t_test) = chapter.load_data()
pixels, classes = chapter.sizes
order = to_device(np.random.permutation(len(x)), chapter.device)
held_out, kept = order[: len(x) // 6], order[len(x) // 6 :][:10_000]
train, validation = (x[kept], t[kept]), (x[held_out], t[held_out])

# %% [markdown]
# ## The search
#
# Some trials will diverge. That is a result too: it marks the edge of what works.

# %%
trials, best = [], None
for _ in range(options.trials or (6 if options.quick else 60)):
    rate, decay = 10 ** np.random.uniform(-4, 0), 10 ** np.random.uniform(-7, -1)
    net = MultiLayerNet(pixels, [100, 100], classes, weight_decay_lambda=decay)
    epochs = chapter.epochs(5, quick=5)
    trainer = Trainer(
        net, *train, *validation, epochs, 100, "Momentum", {"lr": rate}, verbose=False
    )
    try:
        trainer.train()
    except DivergedError:
        trials.append((1 / classes, rate, decay))  # no better than guessing
        continue
    trials.append((trainer.test_acc_list[-1], rate, decay))
    if best is None or trainer.test_acc_list[-1] > best.test_acc_list[-1]:
        best = trainer
if best is None:
    chapter.error("every trial diverged; run more --trials")

trials.sort(reverse=True)
for accuracy, rate, decay in trials[:5]:
    print(f"validation {accuracy:.2%}  rate {rate:.1e}  decay {decay:.1e}")

# %% [markdown]
# Notice that the good trials form an upright band. The rate decides nearly everything, and the
# decay matters only once it is too large. A second search would zoom in on that band.

# %%
accuracies, rates, decays = np.transpose(trials)
figure, panel = plt.subplots(figsize=(7, 4.8))
percent = 100 * accuracies
dots = panel.scatter(rates, decays, c=percent, s=70, vmin=percent[0] - 15, edgecolors="grey")
panel.scatter(rates[0], decays[0], s=260, facecolors="none", edgecolors="red", label="the best")
panel.set(xscale="log", yscale="log", xlabel="learning rate", ylabel="weight decay")
panel.set_title(f"{len(trials)} random trials")
figure.legend(loc="outside lower right")
figure.colorbar(dots, label="validation accuracy (%)", extend="min")
chapter.save_figure("search", figure)

# %% [markdown]
# ## The test set, once
#
# Only now do we open the test set, and only for the winner. We count by hand, and check the
# library's figure against it.

# %%
test_accuracy = float((best.network.predict(x_test).argmax(axis=1) == t_test).mean())
assert np.isclose(test_accuracy, best.network.accuracy(x_test, t_test), atol=1e-3)
print(f"the winner: validation {trials[0][0]:.2%}, test {test_accuracy:.2%}")
chapter.save_model(best.network)
history = {"train_loss": best.train_loss_list, "validation_accuracy": best.test_acc_list}
chapter.finish(best, test_accuracy=test_accuracy, history=history, trials=trials)

# %% [markdown]
# ## Exercises
#
# 1. Draw the rate evenly between 0.0001 and 1 instead. What share of the trials lands below 0.01?
# 2. Run the winner's settings with five seeds. Is its lead over the runner-up larger than chance?
# 3. Add the width of the hidden layers to the search.
