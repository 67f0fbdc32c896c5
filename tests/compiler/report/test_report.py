"""`plan.report`: what the page says and draws, for each kind of plan, and how it is written."""

import os
import re
import tracemalloc
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations, pairwise
from xml.etree.ElementTree import Element

import numpy as np
import pytest

import hopsack as hs
from examples import softmax_by_hand
from hopsack.compiler import memory_cache, unit
from hopsack.compiler.report.banks import positions
from hopsack.compiler.report.occupancy import block_limits
from hopsack.compiler.report.run import run
from hopsack.compiler.report.slots import UNFINISHED, histories
from hopsack.ir.tile.layouts import SharedLayout
from hopsack.runtime.simulator.memory import swizzled
from tests.support.processes import run_python
from tests.support.scheduled import Case

X = hs.Spec((64, 48), hs.float32)
BIG = hs.Spec((8192, 8192), hs.bfloat16)


class Page(HTMLParser):
    """The tree that a browser would see."""

    def __init__(self, html):
        super().__init__()
        self.html, self._open = html, [Element("document")]
        self.feed(html)
        (self.root,) = self._open
        self.text = text_of(self.root)

    def handle_starttag(self, tag, attributes):
        self._open[-1].append(element := Element(tag, dict(attributes)))
        self._open += [element] * (tag not in ("meta", "base", "br"))

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        self._open[-1].append(piece := Element("#text"))
        piece.text = data

    def all(self, selector):
        tag, *classes = selector.split(".")
        return [x for x in self.root.iter(tag) if set(classes) <= set(x.get("class", "").split())]

    def boxes(self):
        """The lines of each box of the graph."""
        return [text_of(box.find("title")).splitlines() for box in self.all("g.box")]

    def row(self, name):
        return next([*map(text_of, row)] for row in self.all("tr") if text_of(row).startswith(name))


def text_of(element):
    return "".join(element.itertext())


@pytest.fixture
def report(tmp_path):
    def read(plan):
        plan.report(tmp_path / "plan.html")
        return Page((tmp_path / "plan.html").read_text(encoding="utf-8"))

    return read


def linear(x, w):
    return x @ w.T


def matmul(*specs, function=linear, **pins):
    usual = {"tile": (128, 64, 64), "stages": 3, "swap": False, "cluster": (1, 1), "split_k": 1}
    return hs.jit(function, schedule=hs.MatmulParams(**usual | pins)).lower(*specs or (BIG, BIG))


def small():
    return hs.jit(lambda x: x + 1).lower(X)


@pytest.fixture(scope="module")
def specialised(tmp_path_factory):
    plan, path = matmul(pingpong=False, store="tma"), tmp_path_factory.mktemp("report") / "plan.html"
    plan.report(str(path))
    return plan, Page(path.read_text(encoding="utf-8"))


def test_the_page_has_the_choices_the_schedule_and_every_level(specialised):
    plan, page = specialised
    (kernel,) = plan.kernels
    assert set(plan.schedule.notes) <= set(map(text_of, page.all("li")))
    schedule, nest = map(text_of, page.all("div.beside")[0].iter("pre"))
    assert schedule.strip().endswith(plan.schedule.replay()) and plan.explain().endswith(nest.strip())
    levels = {text_of(x.find("summary")[0]): x.find("pre") for x in page.all("details")}
    assert text_of(levels["PTX"]).strip() == kernel.ptx.strip()
    assert "wait ring" in "".join(map(text_of, levels["Tile IR, after form_rings"].iter("mark")))
    assert f"{kernel.registers} registers for each thread at launch, and no spills" in page.text


def test_the_page_needs_nothing_else(specialised):
    _, page = specialised
    assert not {x.tag for x in page.root.iter()} & {"script", "link", "img", "iframe", "object"}
    ids = {f"#{x.get('id')}" for x in page.all("section")}
    assert {x.get("href") for x in page.all("a")} == ids
    assert not re.search(r"url\(|@import", text_of(page.all("style")[0]))


def test_the_memory_map_has_each_slot_and_the_barriers(specialised):
    plan, page = specialised
    name, slots, _, size = page.row("x_shared")
    assert "3 slots in ring" in name and re.findall(r"\d", slots) == ["0", "1", "2"]
    assert size == f"{3 * 128 * 64 * 2:,}"
    assert page.row("mbarriers")[0].endswith("ring_full[3], ring_empty[3]")
    assert page.row("All")[-1] == f"{plan.kernels[0].shared_bytes:,}" and "232,448" in page.row("All")[0]


def test_the_memory_map_says_which_tiles_share_memory(report):
    case = Case(lambda x: ((x + 1).named("a")[:, ::-1] * 2).named("b") + 3, "MN", fixed="N", M=3, N=1024)
    s = case.schedule(target=hs.Target(shared_bytes=9000))
    for tile in (s.cache_read("x", "shared"), s.cache_write("a", "shared"), s.cache_write("b", "shared")):
        tile.compute_at("y", s["y"].axes[0])
    page = report(hs.compile(s).lower(*case.inputs()))
    assert "shares memory with b_shared" in page.row("x_shared")[0]
    assert "shares" not in page.row("a_shared")[0] and "9,000" in page.row("All")[0]


def test_banks_are_drawn_with_and_without_the_swizzle_or_the_padding(specialised, report):
    def captions(page):
        return [text_of(caption) for caption in page.all("figcaption")]

    assert captions(specialised[1]) == [
        "Without a swizzle: 8-way conflict",
        "As laid out, with a 128 B swizzle: no conflict",
    ]
    assert captions(report(hs.jit(lambda x: x.T).lower(hs.Spec((512, 512), hs.float32)))) == [
        "Without padding: 32-way conflict",
        "As laid out, with rows padded by 1: no conflict",
    ]


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_the_banks_drawn_are_those_that_the_simulator_decodes(swizzle):
    layout = SharedLayout((192, 16), 2, (1, 0), swizzle // 2, swizzle=swizzle)
    addresses = np.arange(0, 8 * swizzle, 16).reshape(8, -1)
    assert positions(layout, 16) == (swizzled(addresses, swizzle) % 128 // 16).tolist()


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "registers", "blocks", "limit"),
    [
        (256, 0, 33, 6, "registers"),  # a warp's 1,056 are rounded up to 1,280
        (32, 0, 200, 8, "registers"),  # two warps in each quarter, though ten would fit in the whole
        (128, 116_224, 32, 1, "shared memory"),  # half the limit, but the system keeps some for each
        (1000, 0, 16, 2, "warps"),
        (32, 0, 16, 32, "block slots"),
    ],
)
def test_occupancy_names_the_resource_that_runs_out(threads, shared_bytes, registers, blocks, limit):
    limits = block_limits(threads, shared_bytes, registers, hs.Target())
    assert (min(limits.values()), min(limits, key=limits.get)) == (blocks, limit)


# The timeline


def recorded(plan):
    """The events of each lane by its name, and the history of each ring."""
    subject = plan._subject()
    found = run(subject, subject.shown[0])
    lanes = dict(zip((name for name, _ in found.lanes), found.recording.lanes, strict=True))
    return lanes, list(histories(subject.shown[0], found.recording.lanes))


def steps_of(events, kind):
    return [event.step for event in events if event.kind == kind]


def test_the_timeline_says_what_it_is_and_how_it_was_cut(specialised):
    text = specialised[1].text
    assert "order, not time" in text and "The start of block 0" in text
    assert "x_1 cut from 8,192 to 640" in text


@pytest.mark.parametrize("pins", [{}, {"cluster": (2, 1)}, {"load": "threads"}], ids=str)
def test_a_slot_is_loaded_before_its_wgmma_and_again_only_after_it(pins):
    lanes, (ring, *_) = recorded(matmul(pingpong=False, **pins))
    loads = steps_of(lanes["producer of ring"], "cp.async" if "load" in pins else "TMA load")
    products = steps_of(lanes[next(name for name in lanes if name.startswith("consumer"))], "wgmma")
    assert len(products) > 20 and loads[:3] == [0, 1, 2]
    assert all(load < product for load, product in zip(loads, products, strict=False))
    assert all(product < refill for product, refill in zip(products, loads[3:], strict=False))
    assert list(ring.slots) == ["slot 0", "slot 1", "slot 2"]
    for slot, spans in enumerate(ring.slots.values()):
        assert [span.start for span in spans if span.state == "filling"] == loads[slot::3]
        assert all(a.stop <= b.start for a, b in pairwise(spans))


def test_each_cell_is_numbered_with_its_slot(report):
    page = report(matmul(pingpong=False, load="threads", tile=(64, 64, 64)))
    numbers = {}
    for label in page.all("svg")[1].iter("text"):
        if label.get("class") == "on":
            numbers.setdefault(label.get("y"), []).append(int(text_of(label)))
    producer, consumer = numbers.values()
    assert producer[:12] == consumer[:12] == [0, 1, 2] * 4


def test_warpgroups_in_ping_pong_take_turns_and_overlap_their_stores():
    lanes, (_, stores) = recorded(matmul(pingpong=True, store="tma"))
    first, second = (steps_of(lanes[f"consumer {way}"], "wgmma") for way in (0, 1))
    assert first[9] < second[0] and second[9] < first[10]
    assert steps_of(lanes["consumer 0"], "TMA store")[0] in second
    for filling, read, again, *_ in stores.slots.values():
        assert (filling.state, read.state, again.state) == ("filling", "being read", "filling")
        assert filling.stop <= read.start < read.stop <= again.start < UNFINISHED


def test_attention_shows_its_two_products_its_turns_and_its_epilogue(report):
    plan = hs.jit(lambda q, k, v: hs.attention(q, k, v, causal=True)).lower(
        *[hs.Spec((64, 8192, 128), hs.bfloat16)] * 3
    )
    page = report(plan)
    legend = [text_of(entry) for entry in page.all("p.legend")[0]]
    assert {"wgmma into matmul0", "wgmma into output0_online", "TMA store"} <= set(legend)
    # In 11 steps, each of 2 warpgroups takes a turn for the last product too. The first step waits for all.
    assert len(page.all("path.turn")) >= 2 * 12 and len(page.all("circle.counted")) == 2 * 10
    assert "waits for its turn" in page.text and "waits for all but 1 wgmma group" in page.text


def test_a_length_in_memory_does_not_leave_the_timeline_empty():
    arrays = [hs.Spec((256, 1, length, 64), hs.float16) for length in (1, 1024, 1024)]
    program = hs.jit(lambda q, k, v, lengths: hs.attention(q, k, v, lengths=lengths))
    lanes, rings = recorded(program.lower(*arrays, hs.Spec((256,), hs.int32)))
    assert len(steps_of(lanes["consumer"], "wgmma")) >= 8
    assert [len(ring.slots) for ring in rings] == [ring.ring.stages for ring in rings]
    assert all(spans for ring in rings for spans in ring.slots.values())


def test_a_fixed_size_is_not_cut_and_the_run_is_still_bounded(report):
    f = hs.Fusion()
    f.output(linear(*(f.input(name, (65536, 65536), hs.bfloat16) for name in "xw")))
    huge = hs.Spec((65536, 65536), hs.bfloat16)
    plan = hs.compile(f, schedule=hs.MatmulParams(tile=(64, 64, 64), stages=3)).lower(huge, huge)
    tracemalloc.start()
    try:
        text = report(plan).text
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
    assert "The start of block 0, recorded in the simulator on arrays of zeros." in text


def test_a_ring_with_no_matmul_has_a_timeline_too():
    program = hs.compile(softmax_by_hand.define(), schedule=softmax_by_hand.schedule)
    lanes, (ring,) = recorded(program.lower(hs.Spec((8 * 132 * 5, 1024), hs.float16)))
    assert len(steps_of(lanes["producer of ring"], "TMA load")) == 5
    assert [sum(span.state == "being read" for span in spans) for spans in ring.slots.values()] == [2, 2, 1]


def test_a_kernel_that_the_simulator_refuses_has_the_rest_of_its_page(report):
    case = Case(lambda x: x + 1, "MN", fixed="N", M=1, N=65536)
    s = case.schedule(target=hs.Target(shared_bytes=300_000))
    s.cache_read("x", "shared").compute_at("y", s["y"].axes[0])
    s["y"].bind(s["y"].split(s["y"].axes[1], 1024)[1], "thread")
    page = report(hs.compile(s).lower(*case.inputs()))
    assert "there is no timeline. Kernel y: The launch has 262144 bytes" in page.text
    assert page.row("All")[-1] == "262,144"


# The graph


def test_operations_have_the_colour_of_the_kernels_that_compute_them(report):
    plan = matmul(function=lambda x, w: hs.relu(linear(x, w)), split_k=2, split_k_through="workspace")
    page = report(plan)
    assert {box[0]: box[-1] for box in page.boxes()} == {
        "x": "bfloat16[8192, 8192]",
        "w": "bfloat16[8192, 8192]",
        "permute_dims": "in kernel 0",
        "matmul": "in kernel 0, 1",
        "relu": "in kernel 1",
    }
    tints = [[x.get("class") for x in box if "tint" in x.get("class", "")] for box in page.all("g.box")]
    assert tints[2:] == [["tint hue0"], ["tint hue0", "tint hue1"], ["tint hue1"]]


@pytest.mark.parametrize("layers", [2, 9])
def test_no_box_covers_another(report, layers):
    def braid(*xs):
        first = xs[0]
        for _ in range(layers):
            xs = [a + b for a, b in zip(xs, (*xs[1:], first), strict=True)]
        return tuple(xs)

    page = report(hs.jit(braid).lower(*[hs.Spec((8,), hs.int32)] * 3))
    corners = [list(map(int, re.findall(r"-?\d+", box.get("transform")))) for box in page.all("g.box")]
    width, height = (int(page.all("rect.outline")[0].get(side)) for side in ("width", "height"))
    _, _, right, bottom = map(int, page.all("svg")[0].get("viewbox").split())
    assert len(corners) == 3 + 3 * layers
    assert all(0 <= x <= right - width and 0 <= y <= bottom - height for x, y in corners)
    assert all(abs(a[0] - b[0]) > width or abs(a[1] - b[1]) > height for a, b in combinations(corners, 2))


def test_a_large_graph_is_drawn_by_kernel_and_only_some_kernels_in_full(report):
    def chain(x):
        for number in range(2500):
            x = x * 3 if number % 2 else x ^ number
        return x

    plan = hs.jit(chain).lower(hs.Spec((1,), hs.int32))
    page = report(plan)
    assert "With 2,500 operations, the graph is too large" in page.text
    assert sum(int(box[1].split()[0]) for box in page.boxes()[1:]) == 2500
    assert f"Only 8 of the {len(plan.kernels)} kernels are shown in full" in page.text


# Kinds of plan


def test_a_debug_plan_shows_the_checked_kernels(report):
    page = report(hs.jit(lambda x: hs.softmax(x).named("p"), debug="nan").lower(X))
    assert "looks for NaN" in page.row("1 p_scan")[0] and "Kernel IR, with debug's checks" in page.text
    assert "All of block 0" in page.text and "Out-of-bounds" not in page.text


def test_a_hand_schedule_with_atomics_has_its_clearing_kernel(report):
    case = Case(lambda x: hs.sum(x, axis=0), "MN", M=300, N=7)
    s = case.schedule(examples=False)
    part, thread = s["y"].split(s["y"].reduce_axes[0], 64)
    s["y"].bind(part, "block", atomic=True).bind(thread, "thread")
    page = report(hs.compile(s).lower(*case.inputs()))
    assert "clears an array" in page.row("0 clear_y")[0] and page.boxes()[-1][-1] == "in kernel 1"
    assert "No automatic scheduler" in page.text and page.text.count("All of block 0") == 2


def test_a_plan_with_nothing_to_launch_says_so(report):
    assert "has nothing to do" in report(hs.jit(lambda x: x + 1).lower(hs.Spec((0, 4), hs.int32))).text
    s = hs.Schedule(replace(small().schedule.graph, outputs=()))
    assert "launches no kernels" in report(hs.compile(s).lower(X)).text


def test_kernels_from_the_disk_cache_give_the_same_page(report, monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path / "cache"))
    memory_cache.kept.clear()
    fresh = report(small()).html
    assert small().kernels[0].registers
    memory_cache.kept.clear()
    monkeypatch.setattr(unit, "assemble", lambda ptx: pytest.fail("missed the disk cache"))
    assert report(small()).html == fresh


def test_without_nvidias_packages_the_page_says_what_is_missing(tmp_path):
    source = """
        import os, sys
        sys.modules["cuda"] = None
        import hopsack as hs
        hs.jit(lambda x: hs.sin(x)).lower(hs.Spec((9,), hs.float32)).report(os.environ["PAGE"])
    """
    run_python(source, PAGE=tmp_path / "plan.html")
    text = Page((tmp_path / "plan.html").read_text(encoding="utf-8")).text
    assert "PTXabsent. This kernel's maths needs NVIDIA's libdevice" in text
    assert "Registers and spills are not known" in text and "At most" in text and "All of block 0" in text


# Text and files


def test_a_users_words_stay_text(report):
    words = '</pre></title><script>alert("&amp;\'")</script>'

    s = hs.Schedule(replace(small().schedule.graph, name=words), X, target=hs.Target(name=words))
    hs.auto_schedule(s)
    s.notes.append(words)
    exec(compile("s.assume(s.inputs[0].shape[0] < 99)", f"{words}\udcff.py", "exec"))
    plan = hs.compile(s).lower(X)
    page = report(plan)
    assert not page.all("script") and "<script" not in page.html
    assert all(words in text_of(page.all(tag)[0]) for tag in ("title", "h1", "ul"))
    assert f"assumed at {words}\\udcff.py" in page.text
    assert [x.tag for x in Page(plan._repr_html_()).root.iter()] == ["document", "div", "iframe"]


def test_a_notebook_gets_the_same_page_in_a_frame(report):
    (frame,) = Page(small()._repr_html_()).all("iframe")
    assert frame.get("sandbox") == ""
    assert frame.get("srcdoc").replace('<base href="about:srcdoc">', "") == report(small()).html


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("missing/plan.html", "No such file or directory"),
        ("file/plan.html", "Not a directory"),
        ("", "It is a folder"),
        ("pipe", "It is not a plain file"),
        ("a\0b", "null"),
        ("long" * 100, "too long"),
        (3, "The path is a int; expected a str"),
    ],
    ids=lambda value: str(value)[:20].replace("\0", ""),
)
def test_a_bad_path_is_refused_and_nothing_is_left(monkeypatch, tmp_path, path, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    os.mkfifo("pipe")
    with pytest.raises(hs.Error, match=problem):
        small().report(path)
    assert sorted(os.listdir()) == ["file", "pipe"] and (tmp_path / "file").read_text() == "mine"


def test_a_write_that_fails_midway_leaves_the_old_file_whole(tmp_path):
    source = """
        import os, resource
        import hopsack as hs
        plan = hs.jit(lambda x: x + 1).lower(hs.Spec((9,), hs.float32))
        plan.kernels[0].registers
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            plan.report(os.environ["PAGE"])
        except hs.Error as error:
            print(error.message)
    """
    (path := tmp_path / "plan.html").write_text("mine")
    assert "File too large" in run_python(source, PAGE=path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(tmp_path):
    real, link = tmp_path / "real.html", tmp_path / "link.html"
    real.touch(mode=0o600)
    link.symlink_to(real)
    small().report(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert real.read_text(encoding="utf-8").startswith("<!doctype html>")
