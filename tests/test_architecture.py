"""Imports flow one way, and the light parts stay light."""

import ast

import pytest

import jev_dataset
import processors
from jev_dataset.dialects import DIALECTS
from processors.cli import flags
from processors.cli.main import COMMANDS

from .support.processes import python
from .support.records import ROOT

# A module imports only from its own package and from the lines above its own.
LAYERS = {
    "jev_dataset": [
        "errors markdown outputs example", "values", "labels", "questions", "records dialects", "schema "
        "files census splits",
        "reading sources", "pieces skips audit writing", "builder hub", "loading", "tables", "__init__",
    ],
    "processors": [
        "ragged markers render backbones", "tokenization", "encoding batching answers", "evaluation", "attention saved",
        "collator report scoring", "modeling encoded", "prediction", "training labelling pipeline", "cli __init__",
    ],
}  # fmt: skip
NO_TORCH = {"ragged", "markers", "render", "tokenization", "encoding", "batching", "answers", "evaluation"}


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
            assert top != package or rest[0] == own or level[rest[0]] < level[own], f"{path} imports {rest[0]}"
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
    assert flags.DIALECTS == DIALECTS


def test_the_public_names():
    assert jev_dataset.__all__ == ["JevError", "JevWarning", "from_table", "load", "to_record"]
    assert [getattr(processors, name).__name__ for name in processors.__all__] == list(processors._HOMES)
