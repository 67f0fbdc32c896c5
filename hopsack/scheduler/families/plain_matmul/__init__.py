"""The matrix products that tensor cores cannot take: float32, float64, integers and bools."""

from hopsack.scheduler.families.plain_matmul.family import PlainMatmul

__all__ = ["PlainMatmul"]
