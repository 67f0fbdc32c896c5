"""What ATen's matrix products, attention among them, are in Hopsack's terms.

Each translation takes the operation's arguments, as in `operations`, and also `precision=`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

import hopsack as hs
from hopsack.ir.graph.ops.contraction import Precision
from hopsack.scheduler.families.attention.chain import MOST_HEAD
from hopsack.torch.examples import example, hint
from hopsack.torch.operations import overloads, scaled

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
"""The tracer leaves one of its forms in a graph, of which `attention.forms` makes this operation again."""
_BLOCK = 128
"""How much of K, and of N, shares a scale in PyTorch's products with scales for blocks."""


def _addmm(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1, precision: Precision) -> Any:
    if alpha == 0:
        raise hs.DefinitionError("a factor is 0, which drops NaNs")
    if not a.dtype.is_float and (isinstance(alpha, float) or isinstance(beta, float)):
        raise hs.DefinitionError("it rounds its factors")
    product = scaled(hs.matmul(a, b, precision=precision), alpha)
    return product if beta == 0 else product + scaled(bias, beta)


def _grouped(
    a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None, *, precision: Precision
) -> Any:
    if bias is not None:
        raise hs.DefinitionError("it has a bias")
    if offs is None:
        return hs.matmul(a, b, precision=precision)
    if a.ndim == 3:  # the groups are columns
        return hs.grouped_matmul(b.T, a.mT, offs, precision=precision).T
    return hs.grouped_matmul(a, b, offs, precision=precision)


def _with_scales(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    *,
    precision: Precision,
) -> Any:
    if scale_result is not None or {scale_a.dtype, scale_b.dtype} != {hs.float32}:
        raise hs.DefinitionError("it scales its result, or has scales that are not float32")
    if all(n == 1 for n in (*scale_a.shape[1:], *scale_b.shape[:-1])):
        product = hs.matmul(a, b) * hs.reshape(scale_a, (-1, 1)) * hs.reshape(scale_b, (1, -1))
    elif scale_b.shape[-1] == b.shape[-1]:
        product = hs.scaled_matmul(a, b, scale_a, scale_b, block=(_BLOCK, 1))
    else:
        product = hs.scaled_matmul(a, b, scale_a, scale_b, block=(_BLOCK, _BLOCK))
    return product if bias is None else product + bias


def check_attention(query: Node, value: Node) -> None:
    """Raises `DefinitionError` if attention on these arrays would not be one kernel."""
    if example(query).dtype not in (torch.float16, torch.bfloat16):
        raise hs.DefinitionError(f"Hopsack would store the scores of {example(query).dtype}")
    if max(hint(example(x).shape[-1]) for x in (query, value)) > MOST_HEAD:
        raise hs.DefinitionError(f"Hopsack would store the scores of heads over {MOST_HEAD}")


def _attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: Precision,
) -> Any:
    mask, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype is hs.bool else (None, attn_mask)
    if is_causal and q.node.shape[-2] is not k.node.shape[-2]:
        # PyTorch aligns the first query with the first key, and Hopsack the last with the last.
        seen = hs.arange(k.shape[-2]) <= hs.arange(q.shape[-2])[:, None]
        mask, is_causal = seen if mask is None else seen & mask, False
    return hs.attention(q, k, v, scale=scale, causal=is_causal, mask=mask, bias=bias)


PRODUCTS = overloads(
    {
        "mm bmm mv dot matmul": hs.matmul,
        "addmm baddbmm": _addmm,
        "linear": lambda x, weight, bias, *, precision: _addmm(bias, x, weight.T, precision=precision),
        "_grouped_mm": _grouped,
        "_scaled_mm": _with_scales,
        "scaled_dot_product_attention": _attention,
    }
)
