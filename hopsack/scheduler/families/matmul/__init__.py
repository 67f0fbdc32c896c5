"""The family of products on Hopper's tensor cores. `family` chooses, and `scheduler` applies the choice."""

from hopsack.scheduler.families.matmul.family import Matmul, whole_fusion
from hopsack.scheduler.families.matmul.folds import FoldedMatmul
from hopsack.scheduler.families.matmul.params import MatmulParams

__all__ = ["FoldedMatmul", "Matmul", "MatmulParams", "whole_fusion"]
