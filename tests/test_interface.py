"""What a release offered keeps working. A later one may add names, optional parameters, flags and keys."""

import inspect
import json
import pkgutil
import typing

import pytest

from .support import interface
from .support.processes import python
from .support.records import FIXTURES, ROOT

RELEASES = [json.loads(path.read_text()) for path in sorted((FIXTURES / "interface").iterdir())]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Each of these has its upgrade step in the changelog.
CHANGED = {
    *("PackedDecisionModel.forward", "PackedDecisionModel.text_reader", "PackedDecisionModel.load_policy"),
    *("Predictor.probabilities", "Predictor.responses", "Predictor.fingerprint", "Predictor.policy_files"),
    *("Predictor.open", "--output-dir"),
}
NEW_DEFAULTS = {("processors.encode", "num_shards"): "None"}  # which is 1 unless a launcher says otherwise


def released(part):
    return [
        (key.partition("/")[2], value) for each in RELEASES for key, value in each.items() if key.startswith(f"{part}/")
    ]


def further_keywords(name):
    """The keywords that a function takes through a typed `**options`."""
    last = [*inspect.signature(pkgutil.resolve_name(name)).parameters.values()][-1]
    return {
        key
        for kind in typing.get_args(last.annotation)
        if last.kind is last.VAR_KEYWORD
        for key in kind.__annotations__
    }


def test_the_changelog_names_each_change():
    assert {name for name in CHANGED if f"`{name}`" not in (ROOT / "CHANGELOG.md").read_text()} == set()


def test_every_call_still_fits():
    present = interface.signatures()
    for name, before in released("signatures"):
        if name.partition(".")[2] in CHANGED or ".on_" in name:  # only `Trainer` calls a callback's events
            continue
        required = {parameter for parameter, _, default in before if default is None}  # these may gain a default
        before = [[*each[:2], NEW_DEFAULTS.get((name, each[0]), each[2])] for each in before]
        now = [
            [parameter, kind, None if parameter in required else default] for parameter, kind, default in present[name]
        ]
        positional = [parameter for parameter in before if parameter[1] in POSITIONAL]
        assert now[: len(positional)] == positional, name
        assert {each[0] for each in before if each not in now} <= further_keywords(name), name
        added = [parameter for parameter in now if parameter not in before]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_every_flag_is_still_there():
    present = interface.flags()
    for command, before in released("flags"):
        assert set(before) - set(present[command]) <= CHANGED, command


def test_every_json_key_is_still_printed(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    present = interface.json_keys(backbone)
    for command, before in released("json"):
        assert {key.rpartition(".")[2] for key in set(before) - set(present[command])} <= {"threshold"}, command


@pytest.mark.parametrize("module", ["processors.cli", "processors.pipeline"])
@pytest.mark.slow
def test_the_modules_still_run(module):
    assert "usage" in python("-m", module, "--help").stdout.lower()
