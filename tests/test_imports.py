import ast
import pkgutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_files_import_each_other():
    """Also lazily, or for types alone."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("edge_yolo/**/*.py")
    }
    imports = {
        (name, target)
        for name, path in files.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for target in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        if target in files
    }
    assert imports
    assert not {(one, other) for one, other in imports if (other, one) in imports}


def test_what_the_scripts_import_exists():
    """Most are benchmarks, which no test runs."""
    names = {
        f"{node.module}.{alias.name}"
        for path in ROOT.glob("scripts/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("edge_yolo")
        for alias in node.names
    }
    assert names
    for name in names:
        pkgutil.resolve_name(name)
