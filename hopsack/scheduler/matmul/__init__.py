"""The Hopper matmul scheduler."""

from hopsack.scheduler.matmul.params import MatmulParams

__all__ = ["MatmulParams"]
