import ast
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import onnx
import pytest

import edge8
from edge8.exporters.ops.versions import OWN_OPS
from edge8.exporters.targets.catalogue import TARGETS

ROOT = Path(__file__).parents[1]
FOLDERS = ["models", "exporters", "calibration", "reports", "toolkit"]
# Objects of our own, whose private members their classes may use.
OURS = ("self", "cls", "source")


def module_name(path):
    parts = ("edge8", *path.relative_to(ROOT).with_suffix("").parts)
    return ".".join(parts).replace(".toolkit", "").removesuffix(".__init__")


TREES = {
    module_name(path): ast.parse(path.read_text("utf-8"))
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}
OP_NAMES = {schema.name for schema in onnx.defs.get_all_schemas()} | {*OWN_OPS}


def nodes(*excused):
    for module, tree in TREES.items():
        if not module.startswith(tuple(f"edge8.{name}" for name in excused)):
            yield from ((f"{module}:{getattr(n, 'lineno', 0)}", n) for n in ast.walk(tree))


def texts(items):
    return [n.value for n in items if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def imports(tree):
    """Those in functions and for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in TREES else node.module


def imported_folders(path):
    for name in imports(TREES[module_name(path)]):
        package, folder, *_ = [*name.split("."), ""]
        if package == "edge8":
            yield folder if folder in FOLDERS else "toolkit"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    found = {name for path in (ROOT / folder).rglob("*.py") for name in imported_folders(path)}
    assert folder in found
    assert found <= set(FOLDERS[: FOLDERS.index(folder) + 1])


def test_there_is_no_import_circle():
    graph = {module: set(imports(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(TREES)


def test_only_the_ops_and_the_targets_list_op_names():
    def listed(node):
        if isinstance(node, ast.MatchOr):
            return texts(getattr(pattern, "value", None) for pattern in node.patterns)
        words = texts([node])[0].replace("|", " ").split() if texts([node]) else []
        members = getattr(node, "elts", None) or getattr(node, "keys", [])
        return words if OP_NAMES.issuperset(words) else texts(members)

    found = nodes("exporters.ops", "exporters.targets")
    assert [place for place, node in found if len(OP_NAMES & {*listed(node)}) > 1] == []


def test_only_the_targets_know_their_names():
    """Some packages, and tflite-runtime's title, happen to be spelt as their targets."""
    found = [*nodes("exporters.targets")]
    packages = [
        argument
        for _, node in found
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("find_spec", "import_module", "version")
        for argument in node.args
    ]
    named = [
        (place, text)
        for place, node in found
        for text in texts([node])
        if node not in packages
        and any(text == name or f"--target {name}" in text for name in TARGETS)
    ]
    assert [text for _, text in named] == ["tflite-runtime"], named


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for _, node in nodes("models") if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_writers_choose_no_scale():
    writers = [m for m in TREES if m.startswith(("edge8.exporters.onnx", "edge8.exporters.tflite"))]
    calls = [
        ast.unparse(n.func) for m in writers for n in ast.walk(TREES[m]) if isinstance(n, ast.Call)
    ]
    assert "Encoding.of_constant" in calls
    assert not {"Encoding", "Encoding.covering", "up_to"} & {*calls}


def test_private_interfaces_of_torch_and_litert_stay_in_one_module_each():
    def is_private(node):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "ai_edge_litert")):
            return any("._" in f"{node.module}.{alias.name}" for alias in node.names)
        foreign = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in OURS
        return foreign and node.attr[0] == "_" and node.attr[-1] != "_"

    found = nodes("exporters.sources.torch_internals", "exporters.runtimes.lite_session")
    assert [place for place, node in found if is_private(node)] == []


def test_every_package_is_in_the_wheel():
    packages = {
        ".".join(("edge8", *path.parent.relative_to(ROOT).parts)).replace(".toolkit", "")
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("__init__.py")
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert packages == set(project["tool"]["setuptools"]["packages"])


def test_the_command_line_starts_without_the_heavy_libraries():
    code = "import sys, edge8.cli; print(*{'torch', 'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_every_public_name_loads():
    assert all(callable(getattr(edge8, name)) for name in edge8.__all__)
