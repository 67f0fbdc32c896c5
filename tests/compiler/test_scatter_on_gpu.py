"""Scatters at real sizes, in CUDA graphs and from a saved file."""

import pytest

import hopsack as hs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


@pytest.mark.parametrize(("batch", "tokens"), [(16, 1), (2, 300)])
def test_a_replayed_graph_writes_a_projection_at_the_new_position_and_attends_to_it(batch, tokens):
    @hs.jit
    def step(cache, x, w, q, start):
        k = hs.permute_dims(hs.reshape(x @ w.T, (batch, tokens, 8, 128)), (0, 2, 1, 3))
        cache = cache.at[:, :, start : start + tokens].set(k)
        return cache, hs.attention(q, cache, cache)

    cache, x, w = whole(batch, 8, 1024, 128), whole(batch, tokens, 512), whole(1024, 512) / 16
    q, start = whole(batch, 8, tokens, 128) / 8, torch.tensor(0, device="cuda")
    step(cache, x, w, q, start, out=(cache, None))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, found = step(cache, x, w, q, start, out=(cache, None))
    wanted = cache.clone()
    for at in 7, 1024 - tokens:
        start.fill_(at)
        graph.replay()
        wanted[:, :, at : at + tokens] = (x.float() @ w.float().T).view(batch, tokens, 8, 128).transpose(1, 2)
        assert torch.equal(cache, wanted)
        exact = torch.nn.functional.scaled_dot_product_attention(q.float(), wanted.float(), wanted.float())
        assert (found - exact).norm() < 6e-3 * exact.norm()


def test_many_duplicates_give_the_same_bits_on_every_run():
    count, rows = 300_007, 1000
    at = (rows ** torch.rand(count, device="cuda")).long() - 1
    table, values = torch.randn(rows, 8, device="cuda"), torch.randn(count, 8, device="cuda")
    program = hs.jit(lambda x, i, v: (x.at[i].add(v), x.at[i].set(v)))
    added, replaced = program(table, at, values)
    exact = table.double().index_add(0, at, values.double())
    assert (added - exact).norm() < 1e-6 * exact.norm()
    last = torch.full((rows,), -1, device="cuda").scatter_reduce(0, at, torch.arange(count, device="cuda"), "amax")
    assert torch.equal(replaced, torch.where(last[:, None] < 0, table, values[last]))
    for _ in range(5):
        assert torch.equal(program(table, at, values)[0], added)


def test_a_saved_program_updates_in_place_or_not_as_it_is_called(tmp_path):
    x, at, values = whole(64, 16), torch.tensor([3, -1, 3], device="cuda"), whole(3, 16)
    specs = [hs.Spec(tuple(array.shape), array.dtype) for array in (x, at, values)]
    hs.jit(lambda x, i, v: x.at[i].set(v)).save(tmp_path / "update", *specs)
    program, before, wanted = hs.load(tmp_path / "update"), x.clone(), x.clone()
    wanted[-1], wanted[3] = values[1], values[2]
    assert torch.equal(program(x, at, values), wanted)
    assert torch.equal(x, before)
    program(x, at, values, out=x)
    assert torch.equal(x, wanted)
