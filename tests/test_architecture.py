"""Imports flow one way, and the light parts stay light."""

import ast
import graphlib
from collections import Counter

import pytest

import jev_dataset
import processors
from jev_dataset.io.dialects import DIALECTS
from processors.cli import flags
from processors.cli.main import COMMANDS
from processors.inference.teachers import APIS

from .support.processes import python
from .support.records import ROOT

# A package imports only from itself and from those before it.
LAYERS = {
    "jev_dataset": [
        "errors", "display", "markdown", "records", "io example", "builder tables", "reader",
        "loading saving", "corpus", "card", "hub",
    ],
    "processors": [
        "ragged options methods", "migrations backbones", "traits", "encoding", "artifacts", "processor", "attention",
        "collator packing", "modeling", "model", "tuning preparing", "scorers", "predictor", "inference", "deploy",
        "evaluation", "training", "cli pipeline",
    ],
}  # fmt: skip
# The registry of methods is at the bottom, and imports their folders only on use. Those may import anything.
METHODS = ROOT / "processors" / "methods"
SOURCE = [path for package in LAYERS for path in (ROOT / package).rglob("*.py")]
FOLDERS = {path.name for path in METHODS.iterdir() if (path / "__init__.py").exists()}


def imports(path, at_load=False):
    package = path.relative_to(ROOT).parts[:-1]
    tree = ast.parse(path.read_text())
    for node in tree.body if at_load else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            assert node.level or not node.module.startswith("processors"), f"{path} must import relatively"
            yield from (base + (node.module.split(".") if node.module else []) + [alias.name] for alias in node.names)


@pytest.mark.parametrize("package", LAYERS)
def test_imports_flow_one_way(package):
    level = {name: number for number, line in enumerate(LAYERS[package]) for name in line.split()}
    for path in (ROOT / package).rglob("*.py"):
        own = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            is_method = METHODS in path.parents and path.name != "__init__.py"
            is_method |= (own, rest[:2]) == ("processor", ["inference", "decoding"])  # for `JevProcessor.decode`
            if top == package and own not in (rest[0], "__init__", "cli") and not is_method:
                assert level[rest[0]] < level[own], f"{path} imports {rest[0]}"
            is_heavy = top in ("processors", "torch", "transformers")
            assert package == "processors" or not is_heavy, f"{path} imports {top}"


def test_no_modules_import_each_other():
    def module_of(parts):
        """The file that a dotted name lies in."""
        files = (ROOT.joinpath(*parts[:end]).with_suffix(".py") for end in range(len(parts), 1, -1))
        return next((path for path in files if path.exists()), None)

    needs = {path: set(map(module_of, imports(path, at_load=True))) - {None} for path in SOURCE}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(SOURCE)


def test_no_two_classes_have_one_name():
    nodes = (node for path in SOURCE for node in ast.parse(path.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def names_a_method(path):
    """Whether a file imports from a method's folder, or has the name of a method or a layout as a text."""
    names = {*processors.methods.layout_names(), *(method.name for method in processors.methods.METHODS)}
    source = path.read_text().replace('behavior="isolated"', "")  # the tokenizers library has that word too
    texts = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    reaches_in = any(
        parts[:2] == ["processors", "methods"] and parts[2] in FOLDERS for parts in imports(path) if parts[2:]
    )
    return reaches_in or bool(texts & names)


def test_only_three_other_files_name_a_method():
    root = ROOT / "processors"
    others = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in ("methods", "cli")]
    naming = {path.relative_to(root).as_posix() for path in others if names_a_method(path)}
    aliases = [value for value in vars(processors.methods).values() if value in processors.methods.layout_names()]
    assert aliases == []  # or a file could name a method through one
    assert naming == {"__init__.py", "migrations.py", "evaluation/review.py"}


LIGHT = """
import importlib, pkgutil, sys, jev_dataset, processors.artifacts
for package in (jev_dataset, processors.artifacts):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
processors.Predictor
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""


def test_records_policies_and_the_predictor_import_no_torch():
    assert python("-c", LIGHT).stdout.strip() == "[]"


HELP = """
import contextlib, sys
from processors.cli.main import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "transformers", "datasets", "numpy", "pyarrow", "rich"} & set(sys.modules)
"""


def test_help_imports_nothing_heavy():
    assert python("-c", HELP).stdout.count("usage:") == 1 + len(COMMANDS)
    assert DIALECTS == flags.DIALECTS
    assert tuple(APIS) == flags.APIS


def test_the_public_names_are_listed():
    assert [getattr(processors, name).__name__ for name in processors.__all__] == processors.__all__
    assert set(processors.__all__) <= set(dir(processors))
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jev_dataset.__all__ + processors.__all__ if f"| `{name}" not in reference] == []


def test_commands_use_only_the_public_names():
    public = {f"{package.__name__}.{name}" for package in (jev_dataset, processors) for name in package.__all__}
    assert {function for _, function in COMMANDS.values()} <= public
    for path in (ROOT / "processors" / "cli").glob("*.py"):
        used = {rest[0] for top, *rest in imports(path) if top == "processors"}
        assert used <= {"cli", "methods", "training", *processors.__all__}, path


BROKEN_PIPELINE = """
import sys, transformers
sys.modules["transformers.decision.modeling_utils"] = None
from processors import PackedDecisionModel, Predictor
"""


@pytest.mark.slow
def test_the_model_does_not_need_the_experimental_pipeline():
    python("-c", BROKEN_PIPELINE)
