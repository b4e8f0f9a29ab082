"""Data sets, ready to train on."""

from dlscratch.datasets._mnist import load_mnist

__all__ = ["load_mnist"]
