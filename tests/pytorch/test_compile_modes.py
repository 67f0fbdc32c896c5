"""`mode=`, as `torch.compile` and Hugging Face's `generate` pass it."""

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import hopsack.torch  # noqa: E402
from hopsack.compiler.tuning import Tuner  # noqa: E402
from hopsack.runtime.checks import RefusedOutput  # noqa: E402
from hopsack.torch import compiling, replay  # noqa: E402
from tests.support.reports import left  # noqa: E402

nn = torch.nn


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    torch._dynamo.reset()


def in_mode(function, mode="reduce-overhead"):
    return torch.compile(function, backend=hopsack.torch.backend, mode=mode)


@pytest.mark.parametrize(
    ("mode", "tunes"),
    [
        ("default", False),
        ("reduce-overhead", False),
        ("max-autotune", True),
        ("max-autotune-no-cudagraphs", True),
    ],
)
def test_each_mode_gives_eagers_result_and_max_autotune_tunes(mode, tunes, place, monkeypatch):
    asked, schedule = [], Tuner.schedule
    monkeypatch.setattr(Tuner, "schedule", lambda *args: asked.append(args) or schedule(*args))
    x = torch.randint(-2, 3, (32, 32), device=place).bfloat16()
    assert torch.equal(in_mode(lambda x: (x @ x).relu(), mode)(x), (x @ x).relu())
    assert bool(asked) == tunes


@pytest.fixture
def recorded(monkeypatch):
    """What the backend asks PyTorch to record, when it takes the host for a GPU."""
    found, wrap = [], replay.Replay().wrap

    class Gpu:
        type, index = "cuda", 0

        def __ne__(self, other):
            return other.type != "cpu"

    def cudagraphify(run, inputs, static, **options):
        found.append(
            {"inputs": len(inputs), "types": set(map(type, inputs)), "static": list(static), **options}
        )
        return run

    monkeypatch.setattr(replay.cudagraph_trees, "cudagraphify_impl", cudagraphify)
    monkeypatch.setattr(compiling, "_replay", lambda: lambda *args: wrap(*args[:-1], Gpu()))
    return found


def test_parameters_and_saved_tensors_are_recorded_where_they_lie(recorded):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    in_mode(model)(torch.ones(4, 8)).sum().backward()
    forward, backward = recorded
    assert (forward["inputs"], len(forward["static"]), forward["is_backward"]) == (3, 2, False)
    assert (backward["static"], backward["is_backward"]) == (list(range(backward["inputs"] - 1)), True)


def test_pytorch_sees_the_changing_sizes_as_ints(recorded):
    x = torch.ones(3, 2)
    torch._dynamo.mark_dynamic(x, 0)
    in_mode(lambda x: x * 2)(x)
    assert [call["types"] for call in recorded] == [{int, torch.Tensor}]


def test_pytorch_is_told_which_inputs_change(recorded):
    in_mode(lambda x, cache: cache.index_copy_(0, x, cache[:1] * 2).sum())(torch.tensor([1]), torch.ones(3))
    ((call),) = recorded
    assert call["is_inference"] and len(call["mutated_input_idxs"]) == 1


def test_a_graph_that_reads_a_value_on_the_host_is_not_recorded(recorded):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert in_mode(lambda x: x.nonzero().sum())(torch.tensor([0, 1, 1])) == 3
    assert in_mode(lambda x: torch.cond(x > 0, lambda: x + 1, lambda: x - 1))(torch.tensor(2.0)) == 3
    assert not recorded


@pytest.mark.gpu
def test_replays_follow_their_inputs_and_guard_their_results():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).cuda()
    ours = in_mode(model)
    with torch.no_grad():
        first = ours(torch.randn(32, 64, device="cuda"))
        for _ in range(5):
            x = torch.randn(32, 64, device="cuda")
            torch.testing.assert_close(ours(x), model(x))
    assert replay.cudagraph_trees.get_manager(0).new_graph_id().id > 0
    with pytest.raises(RuntimeError, match="overwritten"):  # as with Inductor, only before the first replay
        first + 1


@pytest.mark.gpu
def test_replayed_training_follows_eager():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).cuda()
    x = torch.randn(32, 64, device="cuda")

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(in_mode(copy.deepcopy(model)))) == pytest.approx(list(losses(model)), rel=1e-4)


def test_generate_compiles_its_steps_with_the_backend(place, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=64, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().to(place, torch.bfloat16)
    titles, compile = [], compiling._compile
    monkeypatch.setattr(compiling, "_compile", lambda *args: titles.append(args[1]) or compile(*args))
    report, refusals, refuse = hopsack.torch.Report(), [], RefusedOutput.__init__
    monkeypatch.setattr(RefusedOutput, "__init__", lambda *args: refusals.append(args) or refuse(*args))
    settings = transformers.CompileConfig(backend=partial(hopsack.torch.backend, options={"report": report}))
    settings._compile_all_devices = True

    def logits(**options):
        prompt = torch.tensor([[5, 9, 3]], device=place)
        options |= {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
        # Each step has one allowed token, so that a near tie cannot part the two runs.
        allowed = lambda _, tokens: [len(tokens) + 7]  # noqa: E731
        return torch.stack(
            model.generate(prompt, max_new_tokens=5, prefix_allowed_tokens_fn=allowed, **options).logits
        )

    wanted, found = logits(disable_compile=True), logits(compile_config=settings)
    assert len(titles) == 1
    assert not refusals and not left(report)  # or a cache or its length would be copied at each step
    assert (found - wanted).norm() < 2**-6 * wanted.norm()
