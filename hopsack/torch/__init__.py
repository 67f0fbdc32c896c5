"""Hopsack inside PyTorch: a `torch.compile` backend, custom operators, and sharded tensors."""

from hopsack.torch.compiling import backend
from hopsack.torch.custom import custom_op
from hopsack.torch.report import Report

__all__ = ["Report", "backend", "custom_op"]
