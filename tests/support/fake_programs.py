"""Programs of hand-written launch specs, whose kernels are Python functions for the fake driver."""

from types import SimpleNamespace

import numpy as np

from hopsack.ir.dtypes import float16, float32, int32
from hopsack.ir.index import ONE, ceil_div, symbol
from hopsack.ir.launch import Array, Computed, Launch, Pointer, ProgramSpec, Scalar, TensorMap, stride_symbol
from hopsack.runtime.call import Choice
from hopsack.runtime.checks import bind_call, check_count, check_facts
from hopsack.runtime.dispatch import Dispatcher
from tests.support.fake_driver import memory_at

N = symbol("N")


class FixedProgram(Dispatcher):
    def __init__(self, spec, device="cuda"):
        super().__init__("fixed", device)
        self.spec, self.choices = spec, 0

    def _argument_names(self, count, keywords):
        names = [parameter.name for parameter in self.spec.inputs]
        check_count(names, count, keywords)
        return names

    def _choose(self, signature):
        self.choices += 1
        values = bind_call(self.spec, signature.args, signature.out)
        check_facts(self.spec, values)
        cubins = [b"\x7fELF" + launch.name.encode() for launch in self.spec.launches]
        return Choice(
            SimpleNamespace(spec=self.spec, cubins=lambda: cubins), values, len(self.spec.outputs) == 1
        )


def vector(name):
    return Array(name, float32, (N,))


def scaling(driver, through_temporary=False):
    """`y = x * factor` for vectors with any stride; or that times `factor` again, in a second kernel."""

    def kernel(source, source_stride, target, target_stride, n, factor):
        values = [memory_at(source + 4 * i * source_stride, 1, np.float32)[0] for i in range(n)]
        for i, value in enumerate(values):
            memory_at(target + 4 * i * target_stride, 1, np.float32)[0] = value * factor

    def launch(source, target):
        arguments = []
        for name in (source, target):
            stride = N * 0 + 1 if name == "between" else stride_symbol(name, 0)
            arguments += Pointer(name, float32), Computed(f"{name}_stride", int32, stride)
        return Launch("scale", (*arguments, Computed("n", int32, N), factor), ceil_div(N, 128), 128)

    driver.kernels["scale"] = "QiQiif", kernel
    factor = Scalar("factor", float32)
    launches = (launch("x", "between"), launch("between", "y")) if through_temporary else (launch("x", "y"),)
    temporaries = (vector("between"),) * through_temporary
    in_place = frozenset({("x", "y")})
    return FixedProgram(
        ProgramSpec((vector("x"), factor), (vector("y"),), launches, temporaries, (), in_place)
    )


def matrix_program(driver):
    rows = symbol("rows")
    pitch = stride_symbol("a", 0) * 2
    tensor_map = TensorMap("a_map", "a", float16, (N, rows), (pitch,), (64, 8), 128, offset=ONE * 32)
    driver.kernels["tiles"] = "M", None
    launch = Launch("tiles", (tensor_map,), ONE, 128)
    return FixedProgram(ProgramSpec((Array("a", float16, (rows, N)),), (vector("y"),), (launch,)))
