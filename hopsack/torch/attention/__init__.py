"""Finds attention in PyTorch's graphs, and gives it to Hopsack or to the best of PyTorch's kernels."""
