"""Train the small network that chapter 3 loads, and write it to datasets/weights/."""

from pathlib import Path

import dlscratch
from dlscratch.models import MultiLayerNet
from dlscratch.schedules import cosine

dlscratch.seed(0)
train, test = dlscratch.load_mnist()
net = MultiLayerNet(784, [48, 32], 10, activation="sigmoid", weight_init_std="xavier")
dlscratch.Trainer(net, *train, *test, 15, 100, "Adam", {"lr": 0.005}, schedule=cosine()).train()
net.save_params(Path(__file__).parent.parent / "datasets" / "weights" / "ch03_mlp.npz")
