"""Shows which kernels a change has altered: `python -m tests.digests [--update] [--write FOLDER] [word ...]`.

The corpus is every benchmark workload, example and golden kernel. A digest covers a kernel's kernel IR and
its launch, which is all that the emitter reads, so it needs neither LLVM nor ptxas. Each program has one
more, of what its launches check.
"""

import argparse
import hashlib
import json
from functools import partial
from pathlib import Path

import hopsack as hs
from benchmarks.workloads import GROUPS
from examples import (
    attention_by_hand,
    distilgpt2_mlp,
    kernel_all_reduce,
    kernel_histogram,
    kernel_layer,
    kernel_matmul,
    kernel_sum,
    matmul_by_hand,
    row_parallel,
    softmax_by_hand,
)
from examples.lessons import lesson_1_fusion, lesson_2_loops, lesson_3_reductions, lesson_4_matmul
from hopsack.ir.kernel import printer
from tests.test_golden import KERNELS, plan_of

RECORD = Path(__file__).parent / "golden" / "digests.json"


def specs(dtype, *shapes):
    return [hs.Spec(shape, dtype) for shape in shapes]


def module_of(program, *arguments):
    return program.lower(*arguments)._compiled.module()


def of_workload(workload):
    arrays = workload.make("meta")
    return module_of(hs.jit(workload.ours), *(hs.Spec(x.shape, x.dtype, x.stride()) for x in arrays))


def of_schedule(example, schedule, arguments):
    return module_of(hs.compile(example.define(), schedule=schedule), *arguments)


def of_kernel(kernel, *arguments):
    return kernel.lower(*arguments, grid=8, block=256)._sized.module()


def corpus():
    """By name, a function that lowers each program."""
    entries = {
        f"{group}: {workload.name}": partial(of_workload, workload)
        for group, workloads in GROUPS.items()
        for workload in workloads
    }
    entries |= {f"golden: {name}": lambda name=name: plan_of(name)._compiled.module() for name in KERNELS}

    rows, squares = specs(hs.float32, (4096, 1024)), specs(hs.bfloat16, (4096, 4096), (4096, 4096))
    lessons = {
        lesson_1_fusion: [*rows, *specs(hs.float32, (1024,))],
        lesson_2_loops: rows,
        lesson_3_reductions: rows,
        lesson_4_matmul: squares,
    }
    for number, (lesson, arguments) in enumerate(lessons.items(), 1):
        for step in lesson.STEPS:
            entries[f"lesson {number}: {step.__name__}"] = partial(of_schedule, lesson, step, arguments)

    x, w, bias, dy = specs(hs.float32, (5, 2048), (3, 5), (3,), (3, 2048))
    up, down = (specs(hs.bfloat16, (1024, k), (k, n), (n,)) for k, n in ((768, 3072), (3072, 768)))
    examples = {
        "matmul by hand": partial(of_schedule, matmul_by_hand, matmul_by_hand.schedule, squares),
        "attention by hand": partial(
            of_schedule,
            attention_by_hand,
            attention_by_hand.schedule,
            specs(hs.bfloat16, *[(2, 16, 8192, 128)] * 3),
        ),
        "softmax by hand": partial(
            of_schedule, softmax_by_hand, softmax_by_hand.schedule, specs(hs.float16, (4096, 1024))
        ),
        "distilgpt2 expand": partial(module_of, hs.jit(distilgpt2_mlp.expand), *up),
        "distilgpt2 project": partial(module_of, hs.jit(distilgpt2_mlp.project), *down),
        "histogram": partial(of_kernel, kernel_histogram.histogram, bias, 0.0, 1.0, hs.Spec((8,), hs.int64)),
        "layer forward": partial(of_kernel, kernel_layer.forward, x, w, bias, dy),
        "layer backward": partial(of_kernel, kernel_layer.backward, x, w, dy, x, w, bias),
        "tiled matmul": partial(
            of_kernel, kernel_matmul.tiled_matmul, *specs(hs.float32, *[(2, 128, 128)] * 3)
        ),
        "sum": partial(of_kernel, kernel_sum.total, *specs(hs.float64, (4096,), (8,), ())),
        "all-reduce": partial(of_kernel, kernel_all_reduce.one_shot, hs.ParallelArray([bias] * 8), bias),
        "row-parallel": partial(
            of_kernel,
            row_parallel.reduce_and_norm,
            hs.ParallelArray([x] * 8, multicast=True),
            x,
            bias,
            x,
            1e-6,
        ),
    }
    return entries | {f"example: {name}": lower for name, lower in examples.items()}


def texts(module):
    """What is digested: each kernel by its name, and the program's interface."""
    spec = module.spec
    checked = (*spec.temporaries, *(fact.condition for fact in spec.facts), *sorted(spec.in_place))
    kernels = {x.launch.name: f"{printer.show(x)}{x.launch}\n" for x in module.kernels}
    return kernels | {"(interface)": "".join(f"{line}\n" for line in checked)}


def digests(parts):
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in parts.items()}


def recorded():
    return json.loads(RECORD.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the programs whose names hold one of these")
    parser.add_argument("--update", action="store_true", help="record the digests as they are now")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write the texts there, to compare")
    options = parser.parse_args()
    entries, old, altered = corpus(), recorded(), 0
    new = {name: old.get(name, {}) for name in entries}
    for name in (name for name in entries if not options.words or any(x in name for x in options.words)):
        parts = texts(entries[name]())
        before, new[name] = new[name], digests(parts)
        if changed := [part for part in before | new[name] if before.get(part) != new[name].get(part)]:
            altered += 1
            print(f"{name}: {', '.join(changed)}", flush=True)
        if options.write:
            options.write.mkdir(parents=True, exist_ok=True)
            (options.write / f"{name}.txt").write_text("\n".join(parts.values()))
    print(f"{altered} programs altered.")
    if options.update:
        lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in new.items())
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    raise SystemExit(bool(altered) and not options.update)


if __name__ == "__main__":
    main()
