"""Turns recorded results into Markdown tables. The benchmarks print the same ones that the manual shows."""

from functools import partial
from statistics import geometric_mean

WORKLOAD_COLUMNS = ("Workload", "Hopsack, µs", "Peers, µs", "Rate", "Speed-up")
ATTENTION_COLUMNS = (*WORKLOAD_COLUMNS, "Error (over cuDNN's)", "Kernels", "Workspace, MiB", "Compile, s")
INDICES_COLUMNS = (*WORKLOAD_COLUMNS, "Error", "Kernels")
MATMULS_COLUMNS = (*INDICES_COLUMNS, "Workspace, MiB")
GROUP_COLUMNS = ("Group", "Workloads", "Geometric mean", "Least")
LEAST_TFLOPS = 100
"""A slower workload's rate is given in TB/s."""
BALANCE = 100
"""With more operations than this for each byte, the table of matmuls gives TFLOP/s even so."""


def line(*cells):
    return "|" + "".join(f" {cell} |" if cell != "" else " |" for cell in cells)


def table(columns, rows):
    return "\n".join([line(*columns), "|---" * len(columns) + "|", *(line(*row) for row in rows)])


def machines(parts):
    """A sentence for each machine on which the named parts were measured."""

    def described(machine):
        versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "card")
        return f"Measured on an {machine['card']}" + (f" with {versions}" if versions else "")

    names = {}
    for name, part in parts.items():
        names.setdefault(described(part["machine"]), []).append(name)
    return "\n".join(
        f"{text}." if len(names) == 1 else f"{text} ({', '.join(found)})." for text, found in names.items()
    )


def with_machine(text, section):
    return f"{text}\n\n{machines({'': section})}"


def speedups(rows):
    """The speed-ups of the workloads that have a peer and did not fail."""
    return [row["speedup"] for row in rows if "speedup" in row]


def summary_cells(rows):
    """How many workloads there are, and the geometric mean and the least of their speed-ups."""
    found, failed = speedups(rows), sum("failure" in row for row in rows)
    count = f"{len(found)}, and {failed} **failed**" if failed else len(found)
    return (count, f"{geometric_mean(found):.2f}", f"{min(found):.2f}") if found else (count, "", "")


def rows_in(parts, group):
    """The rows of a suite that are in one group."""
    return [row for row in parts.values() if row["group"] == group]


def groups(run):
    rows = [(name, *summary_cells(group["rows"])) for name, group in run.items()]
    return f"{table(GROUP_COLUMNS, rows)}\n\n{machines(run)}"


def workload_cells(row):
    if "failure" in row:
        return row["name"], "**failed**", "", "", ""
    times = row["microseconds"]
    late = f" ({row['without_dependent_launch']:.1f})" if "without_dependent_launch" in row else ""
    ours = f"{times['ours']:.1f}{late} ± {row['half_range']:.0%}"
    peers = ", ".join(f"{name} {time:.1f}" for name, time in times.items() if name != "ours")
    is_arithmetic = row.get("tflops", 0) > LEAST_TFLOPS
    rate = f"{row['tflops']:.0f} TFLOP/s" if is_arithmetic else f"{row['terabytes_per_second']:.2f} TB/s"
    return row["name"], ours, peers, rate, f"{row['speedup']:.2f}" if "speedup" in row else ""


def workloads(run):
    rows = []
    for name, group in run.items():
        rows += [(f"**{name}**", "", "", "", ""), *map(workload_cells, group["rows"])]
    spilling = [row["name"] for group in run.values() for row in group["rows"] if row.get("spill_bytes")]
    spills = f"These spill registers: {', '.join(spilling)}." if spilling else "No kernel spills."
    error = max(group["error_at_most"] for group in run.values())
    copy = run["memory"]["copy_terabytes_per_second"]
    footer = f"{spills} No relative error is over {error:.1e}. A plain copy moves {copy:.2f} TB/s."
    return f"{table(WORKLOAD_COLUMNS, rows)}\n\n{footer}"


def tuned(section):
    columns = ("Workloads", "The pick's time over the tuned time, geometric mean", "Worst")
    row = section["workloads"], f"{section['geometric_mean']:.2f}", f"{section['worst']:.2f}"
    return with_machine(table(columns, [row]), section)


def calibrate(section):
    rows = [
        ("Matmuls in the fit", section["workloads"]),
        ("Geometries timed for each, about", section["geometries"]),
        ("The pick's time over the best geometry's, geometric mean", f"{section['in_the_fit']:.2f}"),
        ("The same for matmuls left out of the fit, a third at a time", f"{section['left_out']:.2f}"),
    ]
    return with_machine(table(("What", "Figure"), rows), section)


def llama(section):
    def cells(row):
        times = row["microseconds"]
        peer = min(time for name, time in times.items() if name != "hopsack")
        shown = (f"{times[name]:,.1f}" if name in times else "" for name in ("hopsack", "eager", "inductor"))
        return f"{row['tokens']:,}", *shown, f"{peer / times['hopsack']:.2f}"

    columns = ("Tokens", "Hopsack, µs", "Eager, µs", "Inductor with max-autotune, µs", "Speed-up")
    return with_machine(table(columns, map(cells, section["rows"])), section)


def kernels(section):
    def cells(row):
        ours, cuda, atomics = (row["microseconds"][name] for name in ("hopsack", "cuda", "atomics"))
        size = " x ".join(map(str, row["size"]))
        gain = f"{atomics / ours:.0f}x"
        return size, f"{ours:.1f}", f"{cuda:.1f}", f"{ours / cuda:.2f}", f"{atomics:.0f}", gain

    times = ("Hopsack, µs", "CUDA C++, µs", "Time over CUDA's", "An atomic a thread, µs", "Gain")
    return with_machine(table(("Samples x inputs x outputs", *times), map(cells, section["rows"])), section)


def host(parts):
    call, memory = parts["call"]["microseconds"], parts["memory"]
    cold, cached, peer = parts["compile"]["cold"], parts["compile"]["cached"], parts["inductor"]["cold"]

    def warm(*names):
        return (f"{call[name]:.1f} µs" for name in names)

    def seconds(key, *processes):
        return (f"{process[key]:.3g} s" if key in process else "" for process in processes)

    rows = [
        ("A warm matmul, with its output's allocation", *warm("Hopsack matmul", "torch.mm")),
        ("A warm addition, likewise", *warm("Hopsack add", "torch.add")),
        ("First call of a fused matmul, with empty caches", *seconds("first_call", cold, peer)),
        ("Imports before that", *seconds("imports", cold, peer)),
        ("From process start to that result", *seconds("total", cold, peer)),
        ("PyTorch's start-up, which is part of that", *seconds("start_up", cold, peer)),
        ("First call with a hit in the disk cache", *seconds("first_call", cached), ""),
        ("From process start to that result", *seconds("total", cached), ""),
    ]
    growth = (
        f"Over {memory['calls']:,} calls on {memory['shapes']:,} shapes, host memory grew by "
        f"{memory['host_growth_mib']:.1f} MiB and device memory by {memory['device_growth_mib']:.1f} MiB "
        f"after the first {memory['warm_up_calls']:,}."
    )
    return f"{table(('What', 'Hopsack', 'PyTorch'), rows)}\n\n{growth}\n\n{machines(parts)}"


def lessons(section):
    return steps(section, 2 * section["size"] ** 3, "cuBLAS", section["cublas_microseconds"])


def attention_lesson(section):
    return steps(section, section["flops"], "cuDNN", section["cudnn_microseconds"])


def steps(section, flops, peer, peer_time):
    """The table of a lesson: each step, with its gain over the one before, and then the peer."""
    rows, before = [], None

    def cells(name, time, gain=""):
        return name, f"{time:,.1f}", f"{flops / time / 1e6:.1f}", gain, f"{peer_time / time:.3f}"

    for number, row in enumerate(section["rows"], 1):
        time = row["microseconds"]
        rows.append(cells(f"{number}. {row['step']}", time, f"{before / time:.2f}" if before else ""))
        before = time
    columns = ("Step", "µs", "TFLOP/s", "Gain", f"Fraction of {peer}'s speed")
    return with_machine(table(columns, [*rows, cells(peer, peer_time)]), section)


def sizes(parts):
    """Has rows for those parts that were measured."""

    def new(part):
        titles = {"matmul": "`silu(x @ w.T)` at a new M", "attention": "Decode attention at a new length"}
        for workload, title in titles.items():
            for form in ("Fusion", "jit"):
                row = part[f"{workload} {form}"]
                share = f"{row['scheduled']:.0%} of new sizes were scheduled"
                yield f"{title}, `{form}`", f"{row['milliseconds']:.2f} ms; {share}"

    def first(part):
        title = f"First call of a matmul: median and worst of {part['matmuls']}"
        yield title, f"{part['median']:.2f} s, {part['worst']:.2f} s"

    def launches(part):
        yield "Each further kernel of a warm call", f"{part['microseconds']:.1f} µs"

    def kernels(part):
        for graph, title in {"layer": "a decoder layer", "attention": "decode attention"}.items():
            for kind, each in {"products": "each product", "others": "each other kernel"}.items():
                counts = ", ".join(map(str, part[graph][kind].values()))
                yield f"Kernels for lengths 1 to 8,192: {each} of {title}", counts

    def growth(title, part):
        counts = [name for name in part if name.isdigit()]
        yield title.format("; ".join(counts)), "; ".join(f"{part[count]:.2f}" for count in counts) + " s"

    def memory(part):
        title = f"Growth of memory from the {part['warm_up']:,}th distinct shape to the {part['shapes']:,}th"
        yield (
            title,
            f"{part['host_growth_mib']:.1f} MiB of host, {part['device_growth_mib']:.1f} MiB of device",
        )

    rows_of = {
        "new": new,
        "first": first,
        "launches": launches,
        "kernels": kernels,
        "inputs": partial(growth, "Scheduling and lowering a sum of {} arrays"),
        "layers": partial(growth, "Compiling {} layers in one `jit` function, assembly included"),
        "memory": memory,
    }
    rows = [row for name, rows in rows_of.items() if name in parts for row in rows(parts[name])]
    return f"{table(('What', 'Figure'), rows)}\n\n{machines(parts)}"


def lengths(section):
    def cells(title, key, unit):
        return title, *(f"{section[key][name]:,.1f} {unit}" for name in ("hopsack", "inductor"))

    span = f"{section['lengths']} random lengths from {section['shortest']:,} to {section['longest']:,}"
    unseen = (
        f"A length not seen before whose kernels exist: median of {section['new_lengths_without_compile']}"
    )
    rows = [
        cells(f"{span}, with empty caches", "first_pass_seconds", "s"),
        cells(unseen, "new_length_milliseconds", "ms"),
        cells("Those lengths again", "seen_length_milliseconds", "ms"),
    ]
    model = f"Llama, {section['layers']} layers of width {section['width']}"
    return with_machine(table((model, "Hopsack", "Inductor"), rows), section)


def attention_cells(row):
    if "failure" in row:
        return *workload_cells(row), "", "", "", ""
    errors, seconds = row["errors"], row["compile_seconds"]
    ratio = f" ({errors['ours'] / errors['cuDNN']:.2f})" if "cuDNN" in errors else ""
    costs = row["kernels"], f"{row['workspace_bytes'] / 2**20:,.1f}", f"{seconds:.1f}" if seconds else ""
    return *workload_cells(row), f"{errors['ours']:.1e}{ratio}", *costs


def suite_groups(parts):
    names = dict.fromkeys(row["group"] for row in parts.values())
    return table(GROUP_COLUMNS, [(name, *summary_cells(rows_in(parts, name))) for name in names])


def suite_notes(parts):
    """The mean of the plain workloads, and all that went wrong."""
    rows, notes = [row for row in parts.values() if "failure" not in row], []
    if plain := [row["speedup"] for row in rows if row["group"] == "plain" and "speedup" in row]:
        mean = f"a geometric mean of {geometric_mean(plain):.2f}, and the least is {min(plain):.2f}"
        notes.append(f"The speed-ups of {len(plain)} plain workloads have {mean}.")
    for row in parts.values():
        problems = [f"it failed with {row['failure']}"] if "failure" in row else []
        problems += [f"{peer} is left out after {why}" for peer, why in row.get("left_out", {}).items()]
        problems += [f"{row['spill_bytes']} bytes spill"] if row.get("spill_bytes") else []
        problems += [f"ptxas says {warning}" for warning in row.get("ptxas_warnings", ())]
        notes += [f"{row['name']}: {problem.rstrip('.')}." for problem in problems]
    if rows and not any(row.get("spill_bytes") or row.get("ptxas_warnings") for row in rows):
        notes.append("No kernel spills or has its wgmmas serialised.")
    return "\n".join(notes)


def attention(parts):
    rows = table(ATTENTION_COLUMNS, map(attention_cells, parts.values()))
    return f"{rows}\n\n{suite_notes(parts)}\n\n{machines(parts)}"


def indices_cells(row):
    if "failure" in row:
        return *workload_cells(row), "", ""
    return *workload_cells(row), f"{row['errors']['ours']:.1e}", row.get("kernels", "")


def indices(parts):
    rows = table(INDICES_COLUMNS, map(indices_cells, parts.values()))
    return f"{rows}\n\n{suite_notes(parts)}\n\n{machines(parts)}"


def matmuls_cells(row):
    if "failure" in row:
        return *indices_cells(row), ""
    name, ours, peers, rate, *rest = indices_cells(row)
    peers = ", ".join(filter(None, [peers, *(f"{peer} **left out**" for peer in row["left_out"])]))
    if copy := row.get("copy_terabytes_per_second"):
        rate += f", where a copy moves {copy:.2f}"
    elif row["tflops"] > BALANCE * row["terabytes_per_second"]:
        rate = f"{row['tflops']:.0f} TFLOP/s"
    return name, ours, peers, rate, *rest, f"{row['workspace_bytes'] / 2**20:,.1f}"


def matmuls(parts):
    rows = table(MATMULS_COLUMNS, map(matmuls_cells, parts.values()))
    return f"{suite_groups(parts)}\n\n{rows}\n\n{suite_notes(parts)}\n\n{machines(parts)}"
