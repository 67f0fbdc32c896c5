"""The manual is true: its Python runs, its links lead somewhere, and it describes all that is public."""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import hopsack as hs
from hopsack.compiler.commands.main import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return BLOCK.sub("", text_of(page))


def python_of(page):
    """The page's blocks as one script, each on the lines that it has in the page."""
    text, script = text_of(page), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if "```python" in text_of(page)])
def test_the_python_of_a_page_runs(page, device, tmp_path, monkeypatch):
    blocks = [language for language, _ in BLOCK.findall(text_of(page))]
    assert blocks.count("python") == text_of(page).count("```python"), "a block is indented or not closed"
    source = python_of(page)
    if re.search(r"^(import|from) (hopsack\.)?torch", source, re.MULTILINE):
        register_backend(pytest.importorskip("torch"))
    if device == "sim":
        monkeypatch.setattr("hopsack.runtime.gpu.find_hopper", lambda: None)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}.py"  # hs.kernel reads its function's source from a file
    script.write_text(source, encoding="utf-8")
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()


def register_backend(torch):
    """As installing the package does."""
    if "hopsack" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(import_module("hopsack.torch").backend, name="hopsack")


def anchors_of(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r'(?:src|href)="([^"]+)"', prose)
    assert [link for link in links if ":" not in link and not resolves(link)] == []


def words_in_code(*pages):
    code = (span for page in pages for span in re.findall(r"`[^`]+`", prose_of(page)))
    return set(re.findall(r"--[\w-]+|\w+", " ".join([*code, *map(python_of, pages)])))


@pytest.mark.parametrize("module", ["hopsack", "hopsack.torch"])
def test_every_public_name_is_described(module):
    if module == "hopsack.torch":
        pytest.importorskip("torch")
    described = words_in_code(*(page for page in PAGES if page.name != "architecture.md"))
    assert set(import_module(module).__all__) - described == set()


def test_every_primitive_and_matmul_parameter_is_on_its_page():
    from hopsack.scheduler.primitives.stage import Stage

    members = (*vars(Stage).items(), *vars(hs.Schedule).items())
    primitives = {name for name, member in members if hasattr(member, "__wrapped__")}
    assert "split" in primitives
    assert primitives - words_in_code(ROOT / "docs/schedules.md") == set()
    assert vars(hs.MatmulParams()).keys() - words_in_code(ROOT / "docs/matmul.md") == set()


def test_every_command_and_flag_is_described():
    def names(command):
        for action in command._actions:
            yield from (flag for flag in action.option_strings if flag != "-h")
            if isinstance(action, argparse._SubParsersAction):
                for name, inner in action.choices.items():
                    yield from (name, *names(inner))

    assert set(names(parser())) - words_in_code(ROOT / "docs/command-line.md") == set()


def test_the_commands_that_the_manual_shows_are_understood():
    shell = (code for page in PAGES for language, code in BLOCK.findall(text_of(page)) if language == "sh")
    commands = re.findall(r"^hopsack (.*)", "".join(shell), re.MULTILINE)
    understood = {parser().parse_args(shlex.split(line, comments=True)).command for line in commands}
    assert understood >= {"demo", "doctor", "explain"}


def test_the_limits_page_has_the_versions_that_the_package_requires():
    required = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["torch"]]
    page = text_of(ROOT / "docs/limits.md")
    assert set(re.findall(r"`([\w-]+>=[\d.]+)`", page)) == {entry.partition(";")[0] for entry in required}
    assert f"| Python | {PROJECT['requires-python'].removeprefix('>=')} or newer |" in page
