"""The attention workloads, in bfloat16. Shapes are batch x heads:heads of keys x length x head size.

workload = WORKLOADS["causal-128"]
inputs = workload.make()
ours, cudnn = hs.jit(workload.ours)(*inputs), workload.peers["cuDNN"](*inputs)()
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, product

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import hopsack as hs
from benchmarks.measured import Workload
from benchmarks.workloads import BF16
from examples import attention_by_hand, attention_window

PEERS = ("cuDNN", "Flex", "FA2", "automatic")
MAX_ERROR = 6e-3
"""A relative error, in norm. Rounding the weights and the result to bfloat16 costs about 2.4e-3."""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    size: int
    key_heads: int | None = None

    def __str__(self):
        heads = f"{self.heads}:{self.key_heads}" if self.key_heads else self.heads
        return f"{self.batch}x{heads}x{self.length}x{self.size}"

    def qkv(self, queries=None):
        keys = self.batch, self.key_heads or self.heads, self.length, self.size
        return normal(self.batch, self.heads, queries or self.length, self.size), normal(*keys), normal(*keys)

    def flops(self, pairs):
        """Of both products, if each head has so many pairs of a query and a key that it sees."""
        return 4 * self.batch * self.heads * self.size * pairs

    def pairs(self, causal):
        return self.length * (self.length + 1) // 2 if causal else self.length**2


def normal(*shape):
    return torch.randn(shape, dtype=BF16)


def some_heads(x):
    """The first, a middle and the last head of an array, each as a sequence and a head."""
    batch, heads = x.shape[:2]
    return (0, 0), (batch // 2, heads // 2 - 1), (batch - 1, heads - 1)


def checked_by_head(title, inputs, ours, of_head, peers, flops):
    """A workload whose results are [batch, heads, length, size], and are checked on `some_heads`.

    `of_head` takes a sequence, a head and the inputs, and gives that head's results in float64.
    """

    def exact(*arrays):
        heads = (of_head(*head, *arrays) for head in some_heads(arrays[0]))
        return tuple(map(torch.stack, zip(*heads, strict=True)))

    def sample(x):
        return torch.stack([x[head] for head in some_heads(x)])

    limits = {"max_error": MAX_ERROR, "max_apart": 2 * MAX_ERROR}
    return Workload(title, inputs, ours, exact, peers, flops, sample=sample, **limits)


def is_causal(b, h, m, n):
    return n <= m


def scores_of(q, k, h=0, mask=None, score=None):
    """One head's scores, in the type of its `q` and `k`."""
    x = q @ k.T * q.shape[-1] ** -0.5
    m, n = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    x = score(x, 0, h, m, n) if score else x
    return x.masked_fill(~mask(0, h, m, n), -math.inf) if mask else x


def exact_head(b, h, q, k, v, mask=None, score=None):
    shared = h // (q.shape[1] // k.shape[1])
    return (
        scores_of(q[b, h].double(), k[b, shared].double(), h, mask, score).softmax(-1)
        @ v[b, shared].double(),
    )


def cudnn(q, k, v, bias=None, causal=False):
    def call():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            grouped = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)

    return call


def flex(mask_for=None, score_for=None):
    """FlexAttention, compiled. `mask_for` takes a device, and `score_for` the inputs that follow v."""

    def peer(q, k, v, *others):
        compiled, blocks = prepared(q.shape[2], q.device)
        return lambda: compiled(q, k, v, others, blocks)

    @cache
    def prepared(length, device):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def attend(q, k, v, others, blocks):
            score = score_for(*others) if score_for else None
            return flex_attention(q, k, v, score, blocks, enable_gqa=q.shape[1] != k.shape[1])

        torch._dynamo.reset()  # or the workloads, which share this code, would use up its recompiles
        blocks = create_block_mask(mask_for(device), None, None, length, length, device) if mask_for else None
        return torch.compile(attend, dynamic=False, fullgraph=True), blocks

    return peer


def forward(shape, causal=False):
    mask = is_causal if causal else None
    return checked_by_head(
        f"{shape}, causal" if causal else str(shape),
        shape.qkv,
        lambda q, k, v: hs.attention(q, k, v, causal=causal),
        lambda *arguments: exact_head(*arguments, mask=mask),
        {"cuDNN": lambda *qkv: cudnn(*qkv, causal=causal), "Flex": flex(mask and (lambda device: mask))},
        shape.flops(shape.pairs(causal)),
    )


def capped_window(shape, window, cap):
    def mask(b, h, m, n):
        return (n <= m) & (m - n < window)

    def score_with(library):
        return lambda s, b, h, m, n: cap * library.tanh(s * (1 / cap))

    return checked_by_head(
        f"{shape}, window {window}, soft cap {cap}",
        shape.qkv,
        lambda q, k, v: hs.attention(q, k, v, causal=True, window=window, score=score_with(hs)),
        lambda *arguments: exact_head(*arguments, mask=mask, score=score_with(torch)),
        {"Flex": flex(lambda device: mask, lambda: score_with(torch))},
        shape.flops(sum(min(m + 1, window) for m in range(shape.length))),
    )


def alibi(shape):
    def score_for(slopes):
        return lambda s, b, h, m, n: s - slopes[h] * abs(m - n)

    return checked_by_head(
        f"{shape}, ALiBi",
        lambda: (*shape.qkv(), 2 ** (-8 / shape.heads * torch.arange(1, shape.heads + 1))),
        lambda q, k, v, slopes: hs.attention(q, k, v, score=score_for(slopes)),
        lambda b, h, q, k, v, slopes: exact_head(b, h, q, k, v, score=score_for(slopes.double())),
        {"Flex": flex(score_for=score_for)},
        shape.flops(shape.pairs(False)),
    )


def biased(shape):
    """The bias has a value for each head, query and key, and the sequences share it."""

    def score_for(bias):
        return lambda s, b, h, m, n: s + bias[h, m, n]

    return checked_by_head(
        f"{shape}, bias array",
        lambda: (*shape.qkv(), normal(shape.heads, shape.length, shape.length)),
        lambda q, k, v, bias: hs.attention(q, k, v, bias=bias),
        lambda b, h, q, k, v, bias: exact_head(b, h, q, k, v, score=lambda s, *_: s + bias[h]),
        {"cuDNN": lambda q, k, v, bias: cudnn(q, k, v, bias[None]), "Flex": flex(score_for=score_for)},
        shape.flops(shape.pairs(False)),
    )


def packed(lengths, heads, size):
    """Causal sequences, one after another in arrays that lie in memory as [tokens, heads, size]."""
    shape = Shape(1, heads, sum(lengths), size)

    def inputs():
        arrays = (normal(1, shape.length, heads, size).transpose(1, 2) for _ in range(3))
        return *arrays, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)

    def mask_for(device):
        numbers = [number for number, length in enumerate(lengths) for _ in range(length)]
        sequence = torch.tensor(numbers, dtype=torch.int32, device=device)
        return lambda b, h, m, n: (n <= m) & (sequence[m] == sequence[n])

    def flash(q, k, v, starts):
        from torch.nn.attention.varlen import varlen_attn

        arguments = *(x[0].transpose(0, 1) for x in (q, k, v)), starts, starts, max(lengths), max(lengths)
        return lambda: varlen_attn(*arguments, window_size=(-1, 0)).transpose(0, 1)[None]

    return checked_by_head(
        f"{len(lengths)} packed causal sequences, {shape}",
        inputs,
        lambda q, k, v, starts: hs.attention(q, k, v, causal=True, starts=starts),
        lambda b, h, q, k, v, starts: exact_head(b, h, q, k, v, mask=mask_for(q.device)),
        {"Flex": flex(mask_for), "FA2": flash},
        shape.flops(sum(length * (length + 1) // 2 for length in lengths)),
    )


def decode(shape):
    return checked_by_head(
        f"Decode {shape}",
        lambda: shape.qkv(queries=1),
        lambda q, k, v: hs.attention(q, k, v),
        exact_head,
        {"cuDNN": cudnn},
        shape.flops(shape.length),
    )


def paged(shape, page):
    """Decoding from shuffled pages, with the lengths in memory. cuDNN gets the same keys in dense arrays."""
    count = shape.batch * shape.length // page

    def inputs():
        k, v = (normal(count, shape.key_heads, page, shape.size) for _ in range(2))
        table = torch.randperm(count, dtype=torch.int32).view(shape.batch, -1)
        lengths = torch.full([shape.batch], shape.length, dtype=torch.int32)
        return normal(shape.batch, shape.heads, 1, shape.size), k, v, table, lengths

    def dense(q, k, v, table, lengths):
        return q, *(cache[table.long()].transpose(1, 2).flatten(2, 3).contiguous() for cache in (k, v))

    return checked_by_head(
        f"Decode {shape}, pages of {page}",
        inputs,
        lambda q, k, v, table, lengths: hs.attention(q, k, v, pages=table, lengths=lengths),
        lambda b, h, *arrays: exact_head(b, h, *dense(*arrays)),
        {"cuDNN": lambda *arrays: cudnn(*dense(*arrays))},
        shape.flops(shape.length),
    )


def backward(shape, causal=False):
    """The three gradients. Both sides get the same forward results, and their rates count five products."""
    mask = is_causal if causal else None

    def inputs():
        q, k, v = shape.qkv()
        out, lse = torch.empty_like(q), torch.empty(q.shape[:-1])
        for head in product(range(shape.batch), range(shape.heads)):
            x = scores_of(q[head].float(), k[head].float(), mask=mask)
            out[head], lse[head] = x.softmax(-1) @ v[head].float(), x.logsumexp(-1)
        return normal(*q.shape), q, k, v, out, lse

    def exact(b, h, grad, q, k, v, out, lse):
        grad, q, k, v = (x[b, h].double() for x in (grad, q, k, v))
        p = scores_of(q, k, mask=mask).softmax(-1)
        ds = p * (grad @ v.T - (grad * (p @ v)).sum(-1, keepdim=True)) * shape.size**-0.5
        return ds @ k, ds.T @ q, p.T @ grad

    def by_cudnn(grad, q, k, v, out, lse):
        """Calls the operator itself, as autograd would leave the stream that a CUDA graph captures."""
        aten = torch.ops.aten
        _, own, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, causal
        )
        arguments = grad, q, k, v, out, lse.view(own.shape), seed, offset, None, *sizes, 0.0, causal
        return lambda: aten._scaled_dot_product_cudnn_attention_backward(*arguments)

    return checked_by_head(
        f"Backward {shape}{', causal' * causal}",
        inputs,
        lambda grad, q, k, v, out, lse: hs.attention_backward(grad, q, k, v, out, lse, causal=causal),
        exact,
        {"cuDNN": by_cudnn},
        2.5 * shape.flops(shape.pairs(causal)),
    )


def by_hand(workload, define):
    """An example's fusion of the same maths as `workload`, whose automatic kernel is the only peer."""

    def scheduled(_, device):
        return hs.compile(define(), schedule=attention_by_hand.schedule, device=device)

    automatic = cache(workload.program)
    peers = {"automatic": lambda *inputs: partial(automatic(), *inputs)}
    return replace(workload, title=f"{workload.title}, by hand", compile=scheduled, peers=peers)


GROUPS = {
    "plain": {
        "full-128": forward(Shape(2, 16, 8192, 128)),
        "causal-128": forward(Shape(2, 16, 8192, 128), causal=True),
        "full-64": forward(Shape(2, 32, 8192, 64)),
        "causal-64": forward(Shape(2, 32, 8192, 64), causal=True),
        "full-256": forward(Shape(2, 8, 8192, 256)),
        "gqa-2048": forward(Shape(1, 32, 2048, 128, key_heads=8), causal=True),
        "gqa-512": forward(Shape(32, 32, 512, 128, key_heads=8), causal=True),
    },
    "variants": {
        "window": capped_window(Shape(1, 32, 8192, 128, key_heads=16), window=4096, cap=50),
        "alibi": alibi(Shape(2, 16, 4096, 128)),
        "bias": biased(Shape(2, 16, 4096, 128)),
        "vit": forward(Shape(64, 12, 197, 64)),
        "full-80": forward(Shape(8, 16, 1024, 80)),
        "packed": packed((5000, 130, 2900, 777, 4096, 61, 1500, 1920), heads=16, size=128),
    },
    "decode": {
        "decode-1": decode(Shape(1, 32, 32768, 128, key_heads=8)),
        "decode-64": decode(Shape(64, 32, 4096, 128, key_heads=8)),
        "pages-16": paged(Shape(16, 32, 4096, 128, key_heads=8), page=16),
        "pages-64": paged(Shape(16, 32, 4096, 128, key_heads=8), page=64),
    },
    "backward": {
        "backward-128": backward(Shape(2, 16, 8192, 128)),
        "backward-64": backward(Shape(2, 32, 8192, 64), causal=True),
    },
    "examples": {
        "hand-causal": by_hand(forward(Shape(2, 16, 8192, 128), causal=True), attention_by_hand.define),
        "hand-window": by_hand(
            capped_window(Shape(2, 16, 8192, 128), window=4096, cap=50),
            partial(attention_window.define, window=4096, cap=50),
        ),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
