"""Timing dlscratch beside PyTorch and JAX. Run `make bench`, or `python -m benchmarks --help`."""
