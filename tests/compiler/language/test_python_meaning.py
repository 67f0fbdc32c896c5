"""Python's own containers, iterators, classes and ints mean in a kernel what they mean in Python.

Each text below is the body of `f(n)`, for a run-time int32 `n`. Python gives the right value by running it.
"""

import runpy
import textwrap

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

PRELUDE = """
import bisect, collections, contextlib, copy, dataclasses, enum, functools, heapq, itertools
import math, operator, random, types, typing
import numpy as np
import hopsack as hs

TABLE, LOG, WEIGHTS = {3: 7, 4: 9}, [], np.arange(6).reshape(2, 3)
Pair = collections.namedtuple("Pair", "low high")
sourceless = eval("lambda v: TABLE.get(v, 1)")
sourceless_square, sourceless_is_true = eval("lambda v: v * v + 1, lambda v: v is True")

class Mode(enum.Enum):
    FAST = 2

class Span(typing.NamedTuple):
    low: int
    high: int = 9
    @property
    def length(self): return self.high - self.low

@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 2
    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y) if isinstance(other, Point) else NotImplemented
    def __radd__(self, other): return Point(self.x + other, self.y)
    def __neg__(self): return type(self)(-self.x, -self.y)
    def __iter__(self):
        yield self.x
        yield self.y
    def __getitem__(self, at): return (self.x, self.y)[at]
    @property
    def norm(self): return sum(c * c for c in self)
    @functools.cached_property
    def double(self): return 2 * self.x
    @classmethod
    def diagonal(cls, x): return cls(x, x)

@dataclasses.dataclass(slots=True)
class Scaled:
    x: int
    scale: dataclasses.InitVar[int] = 3
    parts: list = dataclasses.field(default_factory=list)
    def __post_init__(self, scale):
        if scale < 0:
            raise ValueError
        for k in range(scale):
            self.parts.append(self.x * (1, 2, 3)[k])

@dataclasses.dataclass
class Looked:
    x: int
    def __post_init__(self): self.x = TABLE.get(self.x, 1)

@dataclasses.dataclass
class Doubled:
    x: int
    def __setattr__(self, name, value): super().__setattr__(name, 2 * value)
    def __round__(self): return self.x + 1
    def __divmod__(self, other): return self.x, other

class Total:
    def __init__(self, start): self.__value = start
    def add(self, x): self.__value += x
    def __bool__(self): return bool(self.__value)
    @property
    def value(self): return self.__value
    @property
    def looked_up(self): return TABLE.get(self.__value, 1)

class Items(collections.UserList): pass

class Offset(Total):
    def __init__(self, start): super().__init__(start + 1)

class Careful:
    def __init__(self, text):
        try:
            self.number = int(text)
        except ValueError:
            self.number = 5

class Numbered:
    count = 0
    def __init__(self):
        Numbered.count += 1
        self.number = Numbered.count

def multiples(x):
    k = 0
    while True:
        k += 1
        if k == 2:
            continue
        yield x * k

def looked_up(x):
    yield TABLE.get(x, 1)

def below(x):
    for k in range(4):
        if k < x:
            yield k

def logged():
    for k in range(3):
        LOG.append(k)
        yield k

class Guarded:
    def __init__(self, x, scale="2"):
        import fractions
        try:
            scale = int(fractions.Fraction(scale))
        except ValueError:
            scale = 7
        with contextlib.suppress(KeyError):
            scale += TABLE[scale]
        self.x = x * scale
    @property
    def total(self):
        total = 0
        def add(k):
            nonlocal total
            total += self.x * k
        for k in (1, 2):
            add(k)
        else:
            return total
    @property
    def looked_up(self):
        try:
            return TABLE[self.x]
        except KeyError:
            return 1
    @property
    def swallowed(self):
        try:
            return int(self.x)
        except Exception:
            return 1

def finishing(x):
    try:
        yield x
        match 'more':
            case 'more':
                yield x + 1
    finally:
        del x

@functools.total_ordering
class Ranked:
    def __init__(self, rank, x): self.rank, self.x = rank, x
    def __eq__(self, other): return self.rank == other.rank
    def __lt__(self, other): return self.rank < other.rank

class Tabled:
    def __init__(self, x): self.x = x
    def __eq__(self, other): return TABLE.get(self.x) == TABLE.get(other.x)
    def __lt__(self, other): return TABLE.get(self.x + 1, 0) < TABLE.get(other.x + 1, 0)
    def __floor__(self): return TABLE.get(self.x, 0)

class ByThread:
    def __init__(self): self.table = collections.defaultdict(by_thread)

def by_thread(): return TABLE.get(hs.block.rank, 1)

def numbered(): return Numbered().number

def echoing(x):
    sent = yield x
    yield sent + x

class Boxed(typing.Generic[typing.AnyStr]):
    def __init__(self, x):
        total = 0
        for k in range(4100):
            total += k
        self.x = x + total

@functools.singledispatch
def dispatched(x): return x + 1

dispatched.register(tuple, sum)
dispatched.register(float, abs)

@functools.cache
def triple(x): return 3 * x
"""

AGREE = [
    # Containers that hold run-time values
    "d = {'a': n, 2: n + 1}\nd['b'] = d.get('a') * d.pop(2)\nreturn sum(d.values()) + len(d)",
    "d = dict(zip('ab', (n, 2 * n)), c=n)\nd.update(a=1)\nreturn sum(v * len(k) for k, v in d.items())",
    "a = []\nfor k in hs.unroll(3): a.append(n * k)\n"
    "a.reverse()\na[1:] = (n, 1)\nreturn a.pop() + sum(a * 2)",
    "q = collections.deque([n, 1, 2], 3)\nq.append(n * n)\nq.rotate()\nreturn q[0] - q[1]",
    "d = collections.defaultdict(int)\nd['a'] += n\nreturn d['a'] + d['b']",
    "a = [n, 1]\nb = copy.copy(a)\nb[0] = 5\nreturn a[0] + b[0]",
    "return (3 in {n, n + 1}) + 2 * (n in TABLE) + 4 * (n in range(2, 5)) + 8 * (2 in {0: n}.values())",
    "return (n in (None, 3)) + 2 * (None in (n, 1))",
    "t = 0\nfor k in range(n):\n    a = [k]\n    a.append(n)\n    t += sum(a)\nreturn t",
    "t = 0\nfor k in range(n):\n    a = list((k, 1))\n    a[0] += 1\n"
    "    t += a[0] + len(TABLE.copy())\nreturn t",
    "a = [0, 1]\nfor k in range(n): a = [a[1], a[0] + k]\na[0] += 1\na.append(n)\nreturn sum(a)",
    "a = [0, 1]\nfor k in range(n):\n    a[0] += k\n    a = a[::-1]\nreturn a[0] - a[1]",
    "t = 0\nfor k in range(n): t += k * int(WEIGHTS[1].sum()) + WEIGHTS[0, 1] + Mode.FAST.value\nreturn t",
    "a = b = np.ones(2, int)\na += 1\nreturn n * b[0]",
    "t = 0\nfor k in range(n):\n    w = np.zeros(2, int)\n    w[0] = 3\n    t += k * w[0]\nreturn t",
    "t = 0\nfor k in range(n):\n    a = [0] * 2\n    b = a[:]\n    b[1] = k\n    t += sum(a + b)\nreturn t",
    "a = [[n, 1]]\nfor k in range(n): a = [[v + k for v in r] for r in a]\na[0][1] = 4\nreturn sum(a[0])",
    # The library
    "return sum(i * a * b for i, (a, b) in enumerate(zip((n, 2), reversed([3, n]), strict=True), 1))",
    "return functools.reduce(operator.mul, (n, 2, n)) + functools.reduce(lambda a, b: a - b, [n, 1], 3)",
    "return functools.reduce(max, (n, 2)) + math.prod((n, 3)) + pow(n, 2) + operator.neg(n)",
    "return sum(itertools.accumulate(itertools.chain((n,), (1, 2)))) + operator.itemgetter(1)((0, n))",
    "return sum(itertools.starmap(operator.sub, itertools.product((n, 1), (2, n))))",
    "return sum(k * v for k, v in sorted([(2, n), (1, 5)], key=lambda pair: pair[0])[:1])",
    "return sum(filter(lambda v: v is not None, (n, None, 2))) + triple(n) + triple(2)",
    "return (n is None) + isinstance(n, tuple | str) + 2 * isinstance(n, int | hs.Tensor) + (n is False)",
    "return functools.partial(min, 3)(n) + int(math.log2(8)) + len(f'{TABLE}') + len({k for k in 'aab'})",
    # Classes
    "p = -(Point(n) + Point.diagonal(3))\nx, y = 1 + p\nreturn x * y + p.norm + p[0] + p.double",
    "return sum([Point(n), Point(1, n)], Point(0)).norm + dataclasses.replace(Point(n), y=n).y",
    "return sum(Scaled(n).parts) + sum(Scaled(n, 2).parts)",
    "return Span(n).length + Pair(n, 1)._replace(high=n).high + Pair._make((1, n))._asdict()['high']",
    "t = Offset(n)\nt.add(2)\nreturn t.value + (10 if t else 20)",
    "t = 0\nfor k in range(n):\n    s = Total(k)\n    s.add(1)\n"
    "    t += s.value + Careful('x').number\nreturn t",
    "s = types.SimpleNamespace(a=n)\ns.a += 1\nreturn getattr(s, 'a') + getattr(s, 'b', 2)",
    "return round(Doubled(n)) + sum(divmod(Doubled(n), 5))",
    # What cannot be inlined, and what code in C calls
    "return Guarded(n).x + Guarded(n, '3').x + Guarded(n, 'x').total",
    "t = 0\nfor k in range(n): t += Guarded(k).total + sum(finishing(k))\nreturn t",
    "return sourceless_square(n) + sum(map(sourceless_square, (n, 2)))",
    "a = [Ranked(2, n), Ranked(1, n * n)]\nreturn sorted(a)[0].x + a.index(Ranked(1, 0)) + (a[0] >= a[1])",
    "a = [(2, n)]\nheapq.heappush(a, (1, n * n))\nbisect.insort(a, (3, 1))\nreturn heapq.heappop(a)[1]",
    "return heapq.nlargest(1, [(1, n), (2, -n)], key=lambda pair: pair[0])[0][1]",
    "return collections.ChainMap({'a': n}, {'b': 1})['a'] + dataclasses.is_dataclass(Point(n))",
    "g = echoing(n)\nreturn next(g) * g.send(2)",
    "return Boxed[str](n).x + dispatched(n) * operator.call(dispatched, (n, 2))",
    "t = Total(n)\noperator.methodcaller('add', x=n)(t)\noperator.methodcaller('add', 2)(t)\nreturn t.value",
    "return sum(Items([n, 1]))",
    # Iterators, generators and comprehensions
    "items = iter((n, 2, 3))\nreturn next(items) * 10 + sum(items) + next(items, 7)",
    "return sum(a * b for a, b in zip(multiples(n), (1, 2, 3)))",
    "t = 0\nfor k in range(n): t += sum(itertools.islice(multiples(k), 2))\nreturn t",
    "g = (n * k for k in range(3))\nreturn sum(g) + sum(g)",
    "a = n\ng = (a * k for k in range(3))\na = 1\nreturn sum(g)",
    "g = (n * k for k in range(3))\nif n < 2: return 0\nreturn sum(g)",
    "z = zip((n, 1), (2, 3))\nif n > 2: return sum(a * b for a, b in z)\nreturn 0",
    "k = 9\nreturn sum(g() for g in [lambda: k * n for k in range(3)]) + k",
    "t = 0\nfor _ in range(n): [t := t + k for k in (1, 2)]\nreturn t",
    "for v in (n * k for k in range(4)):\n    if v > 5: return v\nreturn -1",
    "a = hs.local(1, hs.int32) if isinstance(n, hs.Tensor) else [0]\n"
    "def visit(k):\n    a[0] += 1\n    return k >= n\n"
    "return any(visit(k) for k in range(4)) + 2 * all(visit(k) for k in range(4)) + 10 * a[0]",
    "return sum(a * b for a, b in zip(Point(n), list(Point(2, n))))",
    "return hs.sum(hs.stack(n * k for k in (1, 2))) if isinstance(n, hs.Tensor) else 3 * n",
    # Numbers
    "t = 0.0\nfor k in range(n): t += 2**-k + 2**k\nreturn round(t * 32)",
    "return bool(n) + (int(n) > 2) - ((n > 3) - (n > 4))",
    "return ((not n) + (not n > 2)) * 10 + ((n in (1, 2)) + any(n > k for k in (0, 1)))",
    "t = 0\nfor k in range(n):\n    j = k - 1 if k > 3 else k\n    t += (k > 0) + (j > 1)\nreturn t",
    "t = 1\nfor _ in range(40): t *= 2\nreturn (t + n) // 1024 + (n < t) + min(t, n) + n % t",
    "t = 2**40 if n > 2 else 1\nif n == 0: t = n\nreturn t",
    "t = 0\nfor k in range(7, -4, n or 9): t = t * 3 + k\n"
    "for k in range(-2, 5, n or -9): t = t * 2 - k\nreturn t",
    "t = 0\nfor k in range(n + (9 - 2**31), n * 0 + -(2**31), -2): t += 1\nreturn t",
]

REFUSED = {
    "return TABLE.get(n, 1)": "takes only compile-time keys",
    "return TABLE[n]": "takes only compile-time keys",
    "return dict.get(TABLE, n, 1)": "takes only compile-time keys",
    "return sum(map(TABLE.get, [n], [1]))": "takes only compile-time keys",
    "return functools.reduce(TABLE.get, [n, 1])": "takes only compile-time keys",
    "return {(3, 1): 2}.get((n, 1), 0)": "takes only compile-time keys",
    "return {Point(3): 2}.get(Point(n), 0)": "takes only compile-time keys",
    "return len({n: 1, 3: 2})": "takes only compile-time keys",
    "return len({n, 3})": "takes only compile-time keys",
    "return len({k * n for k in (1, 2)})": "takes only compile-time keys",
    "return len({k * n: 1 for k in (1, 2)})": "takes only compile-time keys",
    "return len(dict([(n, 1), (3, 2)]))": "takes only compile-time keys",
    "return len(dict.fromkeys([n, 3]))": "takes only compile-time keys",
    "return len(TABLE.keys() & [n])": "takes only compile-time keys",
    "return len(set([n, 3]))": "Python would run set while compiling",
    "return len(set(n * k for k in (1, 2)))": "Python would run set while compiling",
    "return len(collections.Counter([n, 3]))": "Python would run Counter while compiling",
    "return {3}.isdisjoint([n])": "Python would run isdisjoint while compiling",
    "return hash(n)": "Python would run hash while compiling",
    "return n.__hash__()": "takes only compile-time keys",
    "return len(repr(n))": "cannot format a run-time value",
    "return len(f'{Point(n)}')": "cannot format a run-time value",
    "return str(n) == '3'": "can only be joined to others",
    "return 1 if f'{n}' else 0": "can only be joined to others",
    "return 1 if range(n) else 0": "can only be what a `for` statement loops over",
    "return range(n) == range(3)": "can only be what a `for` statement loops over",
    "return [1, 3].index(n)": "cannot branch on",
    "return [1, 3].count(n)": "cannot branch on",
    "return sorted([n, 3])[0]": "cannot branch on",
    "return Point(n) == Point(3)": "cannot branch on",
    "return (n > 2) is True": "Compare with `==`",
    "return operator.is_(n, n + 0)": "Compare with `==`",
    "return isinstance(n, np.integer)": "cannot tell the class of a run-time int32",
    "return isinstance(1 if n else 2, int)": "cannot tell the class of a run-time int64",
    "return dispatched(1.0 if n else 2.0)": "cannot tell the class of a run-time float64",
    "return type(n) is int": "cannot tell the class of a run-time int32",
    "return sourceless(n)": "takes only compile-time keys",
    "return sourceless_is_true(n > 2)": "whose source is in a file",
    "return sourceless_square(300 if n else 2)": "whose source is in a file",
    # The same, in code that Python calls behind the scenes
    "return Looked(n).x": "takes only compile-time keys",
    "return Total(n).looked_up": "takes only compile-time keys",
    "return next(looked_up(n))": "takes only compile-time keys",
    "return Guarded(n).looked_up": "takes only compile-time keys",
    "return Guarded(n).swallowed": "cannot hold `try:`",
    "return [Tabled(n)].count(Tabled(3))": "takes only compile-time keys",
    "return sorted([Tabled(3), Tabled(n)])[0].x": "takes only compile-time keys",
    "return (Tabled(n),) < (Tabled(3),)": "takes only compile-time keys",
    "return math.floor(Tabled(n))": "takes only compile-time keys",
    "return operator.attrgetter('looked_up')(Total(n))": "takes only compile-time keys",
    "return ByThread().table[0]": "takes only compile-time keys",
    "for _ in range(3): n += collections.defaultdict(numbered)[0]": "What Numbered refers to",
    "return sum(below(n))": "decides what this generator yields",
    "return sum(k for k in range(4) if k < n)": "its `if` cannot test a run-time value",
    # Changes that would happen once, however often the code runs
    "g = iter((1, 2, 3))\nfor _ in range(3): n += next(g)": "tuple_iterator exists only while compiling",
    "g = iter((1, 2))\nfor _ in range(2): n += sum(g)": "tuple_iterator exists only while compiling",
    "g = iter((1, 2))\nfor _ in range(2): a, b = g": "tuple_iterator exists only while compiling",
    "g = iter((1, 2))\nfor _ in range(2): list(zip(g, 'a'))": "tuple_iterator exists only while compiling",
    "g = (n for _ in 'ab')\nfor _ in range(2): [*g]": "Generator exists only while compiling",
    "g = itertools.count()\nif n: next(g)\nreturn next(g)": "How far this count has got depends",
    "g = iter((1, 2, 3))\nfor k in g:\n    if k > n: break\nreturn next(g, 0)": "How far this tuple_iterator",
    "g = (k > n for k in (1, 2, 3))\nany(g)\nreturn next(g, 0)": "How far this Generator",
    "g = iter((1, 2, 3))\nany(k > n for k in g)\nreturn next(g, 0)": "How far this tuple_iterator",
    "g = iter((1, 2, 3))\nn in g\nreturn next(g, 0)": "How far this tuple_iterator",
    "for k in logged():\n    if k > n: break": "exists only while compiling",
    "a = []\nfor k in (a.append(1) for _ in 'ab'):\n    if n: break": "list exists only while compiling",
    "a = hs.shared(1, hs.int32)\nany(map(lambda k: a.atomic_add(0, k), (1, 2)))": "next item has an effect",
    "q = collections.deque([1, 2])\nif n: q.popleft()": "deque exists only while compiling",
    "a = [2]\nif n: heapq.heappush(a, 1)": "list exists only while compiling",
    "a = [2]\nif n: list.append(a, 1)": "list exists only while compiling",
    "a = [2]\nif n: operator.setitem(a, 0, 1)": "list exists only while compiling",
    "if n: (LOG or LOG).append(1)": "list exists only while compiling",
    "if n: {0: LOG}.get(0).append(1)": "list exists only while compiling",
    "a = np.ones(2)\nif n: a.fill(2)": "ndarray exists only while compiling",
    "a = np.ones(2)\nif n: a[:1][0] = 2": "ndarray exists only while compiling",
    "a = np.ones(2)\nif n: np.add(a, 1, out=a)": "ndarray exists only while compiling",
    "for _ in range(3): n += random.random()": "Random exists only while compiling",
    "r = np.random.default_rng(0)\nfor _ in range(3): n += r.normal()": "exists only while compiling",
    "for _ in range(3): n += Numbered().number": "What Numbered refers to exists only while compiling",
    "t = Total(0)\nif n: t.add(1)": "Total exists only while compiling",
    "t = Total(0)\nif n: setattr(t, 'a', 1)": "Total exists only while compiling",
    "t = Total(0)\nif n: object.__setattr__(t, 'a', 1)": "Total exists only while compiling",
    # A list that a branch or a loop has copied
    "a, b = [0], [1]\nc = a if n else b\nc[0] = 5\nreturn a[0]": "may be the same list",
    "a, b = [0], [1]\nc = a if n else b\na.reverse()\na[0] = 5\nreturn c[0]": "may be the same list",
    "a = b = [0]\nfor _ in range(2):\n    n += b[0]\n    a[0] += 1\n    a = a": "may be the same list",
    "a, b = [0], [1]\nreturn (a if n else b) is a": "Compare with `==`",
}


def function_of(body, folder):
    (path := folder / "meaning.py").write_text(f"{PRELUDE}\ndef f(n):\n{textwrap.indent(body, '    ')}\n")
    return runpy.run_path(str(path))["f"]


def run(function, device):
    def each(x, y):
        y[hs.block.rank] = function(x[hs.block.rank])

    launch(each, device, np.arange(-3, 7, dtype=np.int32), y := np.zeros(10, np.int64), block=10)
    return y.tolist()


@pytest.mark.parametrize("body", AGREE)
def test_python_and_the_kernel_agree(device, tmp_path, body):
    function = function_of(body, tmp_path)
    assert run(function, device) == list(map(function, range(-3, 7)))


@pytest.mark.parametrize("body", REFUSED)
def test_what_would_differ_is_refused_in_the_users_file(tmp_path, body):
    function = function_of(body, tmp_path)
    with pytest.raises(hs.DefinitionError, match=REFUSED[body]) as caught:
        run(function, "sim")
    assert caught.value.location.file == function.__code__.co_filename
