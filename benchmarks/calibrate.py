"""Fits the matmul cost model's rates to a GPU.

python -m benchmarks.calibrate measure times.jsonl    # on the GPU: many geometries of each workload
python -m benchmarks.calibrate fit times.jsonl        # anywhere: prints rates for matmul/cost.py
"""

import argparse
import dataclasses
import json
import multiprocessing
import random
import statistics
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import hopsack as hs
from benchmarks import results, timing
from benchmarks.workloads import GROUPS, listed
from hopsack.compiler.tracing.trace import trace
from hopsack.ir.dtypes import DTYPES
from hopsack.runtime import gpu
from hopsack.scheduler.families.matmul import cost
from hopsack.scheduler.families.matmul.choose import as_params
from hopsack.scheduler.families.matmul.operands import choose_loads
from hopsack.scheduler.families.matmul.problem import Problem
from hopsack.scheduler.families.matmul.search import ranking
from hopsack.scheduler.families.matmul.traits import Sizes
from hopsack.scheduler.primitives.queries import is_reduction

OTHER_SHAPES = """
8,4096,4096,TN 32,1024,4096,TN 16,12288,4096,TN 4,8192,8192,TN 32,4096,11008,TN 256,4096,4096,TN
96,2048,2048,TN 768,768,768,TN 1536,1536,1536,TN 3072,3072,1024,TN 512,4096,4096,TN 1000,1000,1000,TN
2048,768,768,TT 128,128,16384,TN 384,512,8192,NT 8192,1024,128,TN 1280,5120,1280,TN 4096,1024,4096,TN
344,1208,5416,TN 1112,856,2504,TT 88,920,9176,NN 2552,1336,3768,NT 664,2936,1192,NN 3416,200,4456,TT
"""
"""Beside the benchmark's, so that the rates suit kinds of shape and not just those."""
_ON_TENSOR_CORES = [w for group in GROUPS if group not in ("float32", "memory") for w in GROUPS[group]]
WORKLOADS = {w.name: w for w in (*_ON_TENSOR_CORES, *listed(OTHER_SHAPES))}
LONG_MICROSECONDS = 400
FOLDS, NEAR_TIE, PULL_TO_START = 3, 0.015, 0.02
SHIFT = 100
"""SciPy's difference steps are relative, so the logarithms of the rates are kept away from 0."""


def specs_of(name):
    arrays = WORKLOADS[name].make("meta")
    return [hs.Spec(tuple(x.shape), DTYPES[str(x.dtype).removeprefix("torch.")], x.stride()) for x in arrays]


def problem_of(name, target=None):
    specs = specs_of(name)
    s = hs.Schedule(trace(WORKLOADS[name].ours, specs, {}).fusion, *specs, target=target)
    problem = Problem([stage for stage in s.stages if is_reduction(stage)], s.outputs)
    free = hs.MatmulParams()
    return problem.example_sizes(), problem.traits(choose_loads(problem, free).traits(), free)


def sample(name, count):
    """The model's favourites, its best of each kind, and a random few of the nearly as good."""
    sizes, traits = problem_of(name)
    options, times = ranking(traits, hs.MatmulParams(), sizes)
    ranked = [options.row(at) for at, time in enumerate(times) if time < 1.3 * times[0]]
    count = count // 3 if times[0] > LONG_MICROSECONDS else count
    kinds = {}
    for g, fits_twice in zip(ranked, options.fits_twice, strict=False):
        sharing = g.cluster if times[0] < LONG_MICROSECONDS else max(g.cluster), g.split_k_through
        kinds.setdefault(sharing, g)
        kinds.setdefault(
            (g.pingpong, fits_twice, g.split_k_through, g.warpgroups, g.store, g.epilogue_load), g
        )
    near = ranked[count : 8 * count]
    chosen = [*ranked[:count], *kinds.values(), *random.Random(name).sample(near, min(count // 2, len(near)))]
    return [as_params(g, hs.MatmulParams()).pinned() for g in dict.fromkeys(chosen)]


def program_of(name, pins):
    return hs.jit(WORKLOADS[name].ours, schedule=hs.MatmulParams(**pins))


def precompile(job):
    """Fills the disk cache, and says what is wrong with the kernel if anything is."""
    try:
        spilled = sum(kernel.spill_bytes for kernel in program_of(*job).lower(*specs_of(job[0])).kernels)
    except hs.Error as error:
        return error.message
    return f"{spilled} bytes spilled" if spilled else None


def time_all(name, options):
    workload, programs = WORKLOADS[name], [program_of(name, pins) for pins in options]
    inputs = [workload.make()]
    expected = workload.eager(*inputs[0])
    count = min(timing.sets_for(sum(x.nbytes for x in (*inputs[0], expected))), 64)
    inputs += [workload.make() for _ in range(count - 1)]
    outputs = [torch.empty_like(expected) for _ in inputs]

    calls = {"eager": lambda at: workload.eager(*inputs[at])}
    for number, program in enumerate(programs):
        result = program(*inputs[0], out=outputs[0].fill_(torch.nan))
        error = ((result.float() - expected).norm() / expected.float().norm()).item()
        if not error < 1e-2:
            raise SystemExit(f"{name} with {options[number]} is off by {error}.")
        calls[number] = lambda at, program=program: program(*inputs[at], out=outputs[at])
    times = timing.microseconds(calls, count, rounds=2, milliseconds=1.5, calls=2)
    return [(times[number], pins) for number, pins in enumerate(options)], times["eager"]


def measure(path, count, seconds):
    deadline = time.monotonic() + seconds
    with multiprocessing.get_context("fork").Pool() as pool, path.open("w") as file:
        samples = dict(
            zip(WORKLOADS, pool.starmap(sample, [(name, count) for name in WORKLOADS]), strict=True)
        )
        faults = pool.imap(precompile, [(name, pins) for name in samples for pins in samples[name]], 2)
        for name, options in samples.items():
            if time.monotonic() > deadline:
                break
            checked = [(pins, next(faults)) for pins in options]
            print(*(f"LEFT OUT: {name} with {pins}: {fault}\n" for pins, fault in checked if fault), end="")
            rows, eager = time_all(name, [pins for pins, fault in checked if not fault])
            target = dataclasses.asdict(gpu.target_of(0))
            print(
                json.dumps({"name": name, "target": target, "eager": eager, "rows": rows}),
                file=file,
                flush=True,
            )
            print(
                f"{name}: eager {eager:.1f}, first {rows[0][0]:.1f}, best {min(t for t, _ in rows):.1f}",
                flush=True,
            )
            torch.cuda.empty_cache()


@dataclasses.dataclass(eq=False)
class Measured:
    sizes: Sizes
    model: cost.Model
    times: np.ndarray

    def estimates(self, logs):
        """The logarithm of each geometry's time, for the logarithms of the rates."""
        return np.log(self.model.microseconds(self.sizes, as_rates(logs))[:, 0].astype(float))


def load(paths):
    for record in (json.loads(line) for path in paths for line in path.read_text().splitlines()):
        sizes, traits = problem_of(record["name"], hs.Target(**record["target"]))
        rows = []
        for microseconds, pins in record["rows"]:
            with suppress(hs.ScheduleError):  # it was legal when it was measured
                rows.append((microseconds, ranking(traits, hs.MatmulParams(**pins), sizes)[0][[0]]))
        times, options = zip(*rows, strict=True)
        yield Measured(sizes, cost.Model(sum(options[1:], options[0])), np.array(times))


def as_rates(logs):
    return cost.Rates(*np.exp(logs).tolist())


def fit_times(data, start):
    """Least squares, mostly on how the good geometries of one workload differ."""
    from scipy.optimize import least_squares

    def residuals(shifted):
        found = [PULL_TO_START * (shifted - SHIFT - start)]
        for x in data:
            errors, weights = x.estimates(shifted - SHIFT) - np.log(x.times), (x.times.min() / x.times) ** 3
            bias = np.average(errors, weights=weights)
            found += [(errors - bias) * weights**0.7, [0.7 * bias]]
        return np.concatenate(found)

    options = {"diff_step": 5e-5, "loss": "soft_l1", "f_scale": 0.05, "xtol": 1e-6, "ftol": 1e-4}
    return least_squares(residuals, start + SHIFT, **options).x - SHIFT


def fit_choices(data, start):
    """Moves the rates a little, so that near ties in the model fall on the faster side."""
    from scipy.optimize import minimize

    def loss(logs):
        total = 0.004 * ((logs - start) ** 2).sum()
        for x in data:
            estimates, losses = x.estimates(logs), np.log(x.times / x.times.min())
            chances, errors = np.exp((estimates.min() - estimates) / NEAR_TIE), estimates - np.log(x.times)
            total += np.average(losses, weights=chances) + 4 * np.cov(
                errors, aweights=np.exp(-3 * losses), ddof=0
            )
            total += 0.5 * (estimates.min() - np.log(x.times.min())) ** 2
        return total

    return minimize(loss, start, method="L-BFGS-B", options={"eps": 3e-3, "maxiter": 25}).x


def fit(paths, out):
    data, start = list(load(paths)), np.log(dataclasses.astuple(cost.Rates()))

    def losses(known, asked):
        logs = fit_choices(known, fit_times(known, start))
        return logs, [x.times[x.estimates(logs).argmin()] / x.times.min() for x in asked]

    logs, seen = losses(data, data)
    folds = [data[at::FOLDS] for at in range(FOLDS)]
    unseen = [x for fold in folds for x in losses([x for x in data if x not in fold], fold)[1]]
    print(*(f"{name} = {value:.3g}" for name, value in dataclasses.asdict(as_rates(logs)).items()), sep="\n")
    for title, found in (("in the fit", seen), ("left out of the fit", unseen)):
        print(
            f"For workloads {title}, the model's pick takes {statistics.geometric_mean(found):.3f} times "
            f"the best measured, and at worst {max(found):.2f}."
        )
    figures = {
        "machine": {"card": json.loads(paths[0].read_text().splitlines()[0])["target"]["name"]},
        "workloads": len(data),
        "geometries": round(statistics.mean(len(x.times) for x in data)),
        "in_the_fit": statistics.geometric_mean(seen),
        "left_out": statistics.geometric_mean(unseen),
    }
    results.record(out, "calibrate", figures=figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=30, help="how many favourites of each workload to time")
    parser.add_argument("--seconds", type=float, default=600, help="start no workload after this long")
    results.add_option(parser)
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.files[0], options.count, options.seconds)
    else:
        fit(options.files, options.out)


if __name__ == "__main__":
    main()
