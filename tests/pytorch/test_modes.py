"""A bare program under one of PyTorch's tracers, transforms or modes works or is refused, cold or warm."""

import pytest

import hopsack as hs

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from hopsack.torch import custom_op  # noqa: E402
from tests.support.modes import TRACERS  # noqa: E402


def double_by_hand(x, y):
    y[hs.block.rank] = x[hs.block.rank] * 2


@pytest.fixture(params=["jit", "compile", "kernel", "load"])
def double(request, device, place, tmp_path):
    """A function that doubles 32 floats with a bare program, and has done so before."""
    fusion = hs.Fusion()
    fusion.output(fusion.input("x", (32,), hs.float32) * 2)
    function = hs.compile(fusion, device=device)
    if request.param == "jit":
        function = hs.jit(lambda x: x * 2, device=device)
    elif request.param == "load":
        if device == "sim":
            pytest.skip("a loaded program runs on a GPU only")
        function.save(tmp_path / "double", hs.Spec((32,), hs.float32))
        function = hs.load(tmp_path / "double")
    elif request.param == "kernel":
        kernel, y = hs.kernel(double_by_hand, device=device), torch.empty(32, device=place)

        def function(x):
            kernel(x, y, grid=1, block=32)
            return y

    function(torch.zeros(32, device=place))
    return function


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused(tracer, double, place):
    x = torch.ones(32, device=place)
    with pytest.raises(hs.LaunchError, match=r"is made under .* hopsack\.torch\.custom_op"):
        TRACERS[tracer](lambda _: double(x), x)
    assert (double(x) == 2).all()


WITHOUT_MEMORY = {
    "fake": lambda x: FakeTensorMode().from_tensor(x),
    "meta": lambda x: x.to("meta"),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "functional": torch._to_functional_tensor,
    "zeros": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_a_tensor_without_memory_is_refused(kind, start, double, place):
    x = WITHOUT_MEMORY[kind](torch.ones(start + 32, device=place))[start:]
    with pytest.raises(hs.LaunchError, match=r"no memory of its own|on device meta"):
        double(x)


@pytest.mark.parametrize("transform", ["vmap", "grad", "jacfwd", "functionalize"])
def test_a_transform_is_refused_its_own_tensors_and_gets_no_wrong_constant(transform, double, place):
    x, transformed = torch.ones(32, device=place), getattr(torch.func, transform)
    with pytest.raises(hs.LaunchError, match="no memory of its own"):
        transformed(lambda x: double(x).sum())(x[None] if transform == "vmap" else x)
    try:
        found = transformed(lambda y: (y * double(x)).sum())(x * 3)
    except hs.LaunchError:
        return
    assert torch.equal(found, transformed(lambda y: (y * (x * 2)).sum())(x * 3))


def test_a_mode_that_only_watches_does_no_harm(double, place):
    x = torch.ones(32, device=place)
    with FlopCounterMode(display=False), torch.device("meta"):
        found = double(x)
    assert (found == 2).all()


def test_a_mode_that_changes_new_tensors_is_refused(device, place):
    class Halving(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return operation(*args, **(kwargs or {})).half()

    program, x = hs.jit(lambda x: x * 2, device=device), torch.ones(32, device=place)
    program(x)
    with Halving(), pytest.raises(hs.LaunchError, match="mode changed a new output"):
        program(x)


@pytest.mark.parametrize("tracer", ["make_fx", "make_fx before dispatch", "jit.trace", "export"])
def test_an_operator_is_traced(tracer, device, place):
    operator = custom_op("modes::double", hs.jit(lambda x: x * 2, device=device))
    traced = TRACERS[tracer](lambda x: operator(x) + 1, torch.ones(32, device=place))
    assert (traced(torch.full((32,), 5.0, device=place)) == 11).all()
