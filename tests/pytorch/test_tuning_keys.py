"""Tuning results are stored under a digest of the fusion, so those of version 1 must keep their digests."""

import pytest

from hopsack.compiler.definition import Definition

torch = pytest.importorskip("torch")

from torch.nn.functional import gelu, linear  # noqa: E402

import hopsack.torch  # noqa: E402

RELEASED = {
    "11995f98511d3390": lambda x, w, b: gelu(linear(x, w, b)) + x,
    "a2da8f8f1d21145c": lambda x, w, b: (x @ w).view(2, 64, 4, 8).transpose(1, 2) * 0.5,
    "ddf44e8b3acf3e55": lambda x, w, b: torch.mul(*(x @ w).chunk(2, -1)),
}


@pytest.mark.parametrize("digest", RELEASED)
def test_a_tuned_graph_of_fixed_sizes_has_the_released_digest(digest, monkeypatch):
    def bind(definition, *args):
        raise LookupError(definition.key)

    monkeypatch.setattr(Definition, "bind", bind)
    ours = torch.compile(
        RELEASED[digest], backend=hopsack.torch.backend, dynamic=False, options={"tune": True}
    )
    with pytest.raises(LookupError, match=f"^{digest}"):
        ours(*(torch.ones(shape, dtype=torch.bfloat16) for shape in ((2, 64, 32), (32, 32), (32,))))
