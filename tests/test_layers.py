"""No folder of the package imports a private name of another. Ruff checks the use of private members."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def private_imports(source, package):
    """The private names that a module of `package` imports from Hopsack's other packages."""
    return [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("hopsack")
        for alias in node.names
        if alias.name.startswith("_") and package not in (node.module, node.module.rpartition(".")[0])
    ]


def test_no_private_name_is_imported_from_another_folder():
    found = {
        path: private_imports(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts))
        for path in (ROOT / "hopsack").rglob("*.py")
    }
    assert found and {path: names for path, names in found.items() if names} == {}


def test_such_an_import_is_noticed():
    source = "from hopsack.compiler.program import Program, _TracedProgram"
    assert private_imports(source, "hopsack.torch") == ["hopsack.compiler.program._TracedProgram"]
    assert private_imports(source, "hopsack.compiler") == []
