"""The warm path's test for overlaps finds just the pairs that comparing all with all would."""

import random
from itertools import combinations
from types import SimpleNamespace

import hopsack as hs
from hopsack.runtime.gpu.overlaps import Overlaps


def test_sorting_by_address_finds_what_all_pairs_show():
    rng, outcomes = random.Random(0), set()
    names = [SimpleNamespace(name=name) for name in "abcxyz"]
    program = SimpleNamespace(
        inputs=names[:3], outputs=names[3:], in_place={("a", "x"), ("c", "y"), ("a", "z")}
    )
    for _ in range(300):
        sizes = [rng.choice([4, 4, 12]) for _ in names]
        values = [hs.Spec((size,), hs.uint8, (1,)) for size in sizes]
        values[1], values[5] = rng.choice([values[1], 0.5]), rng.choice([values[5], None])
        overlaps, arrays = (
            Overlaps(program, values),
            [at for at, x in enumerate(values) if isinstance(x, hs.Spec)],
        )
        for _ in range(5):
            words = [4 * rng.randrange(12) for _ in names]
            wanted = any(
                -sizes[b] < words[b] - words[a] < sizes[a]
                and not (
                    (names[a].name, names[b].name) in program.in_place
                    and (words[a], sizes[a]) == (words[b], sizes[b])
                )
                for a, b in combinations(arrays, 2)
                if b >= 3
            )
            assert [overlaps.are_possible(words) for _ in range(2)] == [wanted] * 2
            outcomes.add(wanted)
    assert outcomes == {False, True}
