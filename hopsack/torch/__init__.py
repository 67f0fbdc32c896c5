"""Hopsack inside PyTorch: a `torch.compile` backend, custom operators, and sharded tensors."""

from hopsack.torch.compiling import backend
from hopsack.torch.custom import custom_op
from hopsack.torch.report import Report
from hopsack.torch.untraced import break_graphs_at_programs

__all__ = ["Report", "backend", "custom_op"]

break_graphs_at_programs()
