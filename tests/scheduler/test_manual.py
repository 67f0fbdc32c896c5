"""The examples in the manual's page on schedules run, and their assertions hold."""

import re
from functools import partial
from pathlib import Path

import hopsack as hs


def test_the_examples_of_the_manual_run(device, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "schedules.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples and all("assert" in example for example in examples)
    monkeypatch.setattr(hs, "compile", partial(hs.compile, device=device))
    exec("\n".join(examples), {})
