"""The Hopper matmul scheduler. `scheduler` has its steps; the other modules each serve one of them."""

from hopsack.scheduler.families.matmul.packed import unpack_products
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.roles import can_fuse_epilogue, can_share_kernel, uses_tensor_cores
from hopsack.scheduler.families.matmul.scheduler import schedule_matmul, schedule_products

__all__ = [
    "MatmulParams",
    "can_fuse_epilogue",
    "can_share_kernel",
    "schedule_matmul",
    "schedule_products",
    "unpack_products",
    "uses_tensor_cores",
]
