"""The generated code of the corpus is as recorded. `python -m tests.digests --update` records it anew."""

import pytest

pytest.importorskip("torch", reason="the benchmark's workloads are written with PyTorch")

from tests.digests import corpus, digests, recorded, texts

CORPUS = corpus()


def test_the_record_lists_the_corpus():
    assert list(recorded()) == list(CORPUS)


@pytest.mark.parametrize("name", CORPUS)
def test_the_kernels_are_as_recorded(name):
    assert digests(texts(CORPUS[name]())) == recorded()[name]
