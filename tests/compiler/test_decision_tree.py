"""Regions merge into a tree, in which a search asks only what it must."""

from concurrent.futures import ThreadPoolExecutor

from hopsack.compiler.decision_tree import DecisionTree, Departure, Variant, distinct
from hopsack.ir.index import symbol
from hopsack.scheduler.primitives.region import Observation, exactly, is_zero

M, N = symbol("M"), symbol("N")


def variant(values, *questions):
    region = [Observation(q, sizes, q(*(x.evaluate(values) for x in sizes))) for q, *sizes in questions]
    return Variant("tree", distinct(region), None, values)


def quotient(m, n):
    return m // n


def test_a_question_is_asked_only_after_the_answers_that_led_to_it():
    tree = DecisionTree()
    assert tree.find({"M": 8, "N": 4}) is None
    first = variant({"M": 8, "N": 4}, (is_zero, N), (quotient, M, N))
    tree.add(first)
    assert tree.find({"M": 11, "N": 4}) is first
    assert tree.find({"M": 8, "N": 0}) == Departure(first, first.region[0], True)
    assert tree.find({"M": 12, "N": 4}) == Departure(first, first.region[1], 3)


def test_a_question_that_many_layers_asked_is_asked_once():
    asked = []

    def question(m):
        asked.append(m)
        return m > 4

    tree = DecisionTree()
    for m in (1, 9):
        tree.add(variant({"M": m}, *[(question, M + 1), (question, M + 1)] * 16))
    asked.clear()
    assert tree.find({"M": 7}).example == {"M": 9}
    assert asked == [8]


def test_all_of_a_region_is_checked_even_if_its_questions_came_in_another_order():
    tree = DecisionTree()
    tree.add(variant({"M": 1, "N": 1}, (exactly, M), (exactly, N)))
    tree.add(second := variant({"M": 2, "N": 2}, (is_zero, N % 2), (exactly, M)))
    assert tree.find({"M": 2, "N": 4}) is second
    assert isinstance(tree.find({"M": 2, "N": 3}), Departure)


def test_searches_between_additions_find_every_variant_so_far_and_no_other():
    tree, added = DecisionTree(), {}
    questions = [(is_zero, M // 2**bit % 2) for bit in range(5)]
    for m in (m * 13 % 32 for m in range(32)):
        tree.add(added.setdefault(m, variant({"M": m}, *questions)))
        for other in range(32):
            found = tree.find({"M": other})
            assert found is added[other] if other in added else isinstance(found, Departure)


def test_a_full_tree_starts_afresh():
    tree = DecisionTree()
    for m in range(7):
        tree.add(variant({"M": m}, (exactly, M)), most=4)
    assert [m for m in range(7) if isinstance(tree.find({"M": m}), Variant)] == [4, 5, 6]


def test_threads_add_and_search_at_once():
    tree = DecisionTree()

    def work(m):
        tree.add(variant({"M": m}, (exactly, M), (is_zero, M - m)))
        return tree.find({"M": m}).example["M"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, [*range(100)] * 2)) == [*range(100)] * 2


def test_a_question_is_not_asked_again_of_the_sizes_that_first_answered_it():
    asked = []

    def is_long(n):
        asked.append(n)
        return n > 4

    tree = DecisionTree()
    tree.add(only := variant({"M": 8, "N": 6}, (is_long, N), (is_zero, M % 2)))
    asked.clear()
    assert [tree.find({"M": m, "N": n}) is only for m, n in ((10, 6), (8, 7), (8, 3))] == [True, True, False]
    assert set(asked) == {7, 3}
