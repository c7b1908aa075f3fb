"""Imports flow one way, and the light parts stay light."""

import ast

import pytest
from processors.layouts.options import LAYOUTS

import jev_dataset
import processors
from jev_dataset.io.dialects import DIALECTS
from processors.cli import flags
from processors.cli.main import COMMANDS

from .support.processes import python
from .support.records import ROOT

# A package imports only from itself and from those before it.
LAYERS = {
    "jev_dataset": [
        "errors keywords", "display", "records", "io example", "builder tables", "reader",
        "analysis loading saving", "hub",
    ],
    "processors": [
        "ragged options migrations", "backbones",
        "layouts", "decisions", "tokenization", "encoding", "batching", "modeling",
        "inference", "evaluation", "training", "cli pipeline",
    ],
}  # fmt: skip
NO_TORCH = {"ragged", "decisions", "tokenization", "encoding"}


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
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
            if top == package and own not in (rest[0], "__init__", "cli"):
                assert level[rest[0]] < level[own], f"{path} imports {rest[0]}"
            assert package == "processors" or top not in ("processors", "torch", "transformers"), (
                f"{path} imports {top}"
            )
            assert own not in NO_TORCH or top != "torch", f"{path} imports torch"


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
    assert (DIALECTS, tuple(LAYOUTS)) == (flags.DIALECTS, flags.LAYOUTS)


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
        assert used <= {"cli", *processors.__all__}, path


BROKEN_PIPELINE = """
import sys, transformers
sys.modules["transformers.decision.modeling_utils"] = None
from processors import PackedDecisionModel, Predictor
"""


def test_the_model_does_not_need_the_experimental_pipeline():
    python("-c", BROKEN_PIPELINE)
