"""Imports run one way, and the quick commands load nothing heavy."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

BASE_MODULES = {path.stem for path in (ROOT / "sparsedeploy").glob("[a-z]*.py")}
DEPLOYMENT = {"network", "fixed", "backends", "verification"}
ALLOWED_IMPORTS = {
    **dict.fromkeys([*BASE_MODULES, "network", "data", "datasets", "py"], frozenset()),
    "estimators": {"network"},
    "importers": {"network", "estimators"},
    "fixed": {"network"},
    "backends": {"network", "fixed"},
    "verification": DEPLOYMENT,
    "training": {*DEPLOYMENT, "estimators"},
    "evaluation": {"network", "fixed", "estimators", "training"},
    "report": {*DEPLOYMENT, "evaluation", "estimators", "training", "data"},
    "cli": {
        *DEPLOYMENT,
        "estimators",
        "importers",
        "training",
        "data",
        "datasets",
        "evaluation",
        "report",
    },
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "sparsedeploy").glob("[a-z]*")), ids=lambda p: p.stem
)
def test_package_imports_only_lower_layers(path):
    sources = [path] if path.suffix == ".py" else path.rglob("*.py")
    imported = [name for file in sources for name in iter_imports(file)]
    packages = {name[1] for name in imported if name[0] == "sparsedeploy"}
    assert packages <= {"__version__", path.stem, *ALLOWED_IMPORTS[path.stem], *BASE_MODULES}
    if path.stem in ("network", "fixed"):
        light = {"sparsedeploy", "numpy", "msgspec", *sys.stdlib_module_names}
        light.add("pandas")  # Only inside `detect_events`; the next test covers load time.
        assert {name[0] for name in imported} <= light


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        (["--help"], set()),
        (["export", str(ROOT / "generated" / "simulation.json"), "--target", "c"], {"numpy"}),
    ],
    ids=["help", "export"],
)
def test_quick_commands_import_no_large_library(arguments, allowed, tmp_path):
    program = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
        f"from sparsedeploy.cli.app import main; main({arguments!r})"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    heavy = {"numpy", "pandas", "sklearn", "scipy", "matplotlib", "numba", "onnx", "onnxruntime"}
    assert heavy & set(process.stdout.split()) == allowed
