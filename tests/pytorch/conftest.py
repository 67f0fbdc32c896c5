import pytest


@pytest.fixture
def place(device):
    """PyTorch's name for where the tensors of a test on `device` live."""
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def compiled(device):
    """Compiles a function with the backend, and gives it with its report."""
    import torch

    import hopsack.torch

    def compile(function, **keywords):
        report = hopsack.torch.Report()
        options = {"device": device, "report": report}
        keywords = {"fullgraph": True, **keywords}
        return torch.compile(function, backend=hopsack.torch.backend, options=options, **keywords), report

    torch.manual_seed(0)
    yield compile
    torch._dynamo.reset()
