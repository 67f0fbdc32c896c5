"""The family of kernels around a running sum or a sort."""

from hopsack.scheduler.families.scans.family import Scans

__all__ = ["Scans"]
