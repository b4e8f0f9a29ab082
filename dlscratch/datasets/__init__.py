"""Data sets, ready to train on: bundled, downloaded, or your own files."""

from dlscratch._files import DataError
from dlscratch.datasets._load import Dataset, load_dataset, load_mnist, read_examples
from dlscratch.datasets._pictures import read_digit

__all__ = ["DataError", "Dataset", "load_dataset", "load_mnist", "read_digit", "read_examples"]
