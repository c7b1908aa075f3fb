"""What programs can rely on, as data: exported names with their parameters, flags, and the keys of `--json`.

`python -m tests.support.interface` prints it. A release's is stored in `tests/fixtures/interface`.
"""

import argparse
import contextlib
import inspect
import io
import json
import tempfile

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors.cli.main import _parser, main

from .records import write

_TINY = ["--backbone", "tiny"]
COMMANDS = [
    ["validate", "bad.jsonl"],
    ["stats", "data.jsonl", *_TINY],
    ["show", "data.jsonl"],
    ["convert", "data.jsonl", "-o", "data.parquet"],
    ["split", "data.jsonl", "-o", "parts", "--validation", "0.3", "--test", "0.3"],
    ["push", "parts", "org/name", "--dry-run", "repository"],
    ["encode", "parts", "-o", "rows", *_TINY],
    ["train", "parts", "-o", "model", *_TINY, "--max-steps", "1", "--save-strategy", "no"],
    ["evaluate", "model", "data.jsonl", "--compare", "model", "--resamples", "3"],
    ["calibrate", "model", "parts"],
    ["label", "model", "data.jsonl", "-o", "taught.jsonl"],
]


def _parameters(function):
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def signatures():
    """The parameters of each exported function, and of each public method that an exported class has from us."""
    found = {}
    for package in (jev_dataset, processors):
        for name in package.__all__:
            exported = getattr(package, name)
            members = {name: exported}
            if inspect.isclass(exported):
                wanted = (each for each in dir(exported) if each[0] != "_" or each in ("__init__", "__call__"))
                members = {f"{name}.{each}": getattr(exported, each, None) for each in wanted}
            for key, member in members.items():
                if inspect.isroutine(member) and getattr(member, "__module__", "").startswith(package.__name__):
                    found[f"{package.__name__}.{key}"] = _parameters(member)
    return found


def flags():
    """Each command's flags and positional arguments, with the values that they take."""
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: sorted(
            f"{flag} {choice}".strip()
            for action in parser._actions
            for flag in action.option_strings or [action.metavar]
            for choice in ["", *(action.choices or [])]
        )
        for name, parser in commands.choices.items()
    }


def _keys(value, above=""):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield above + key
        if key not in ("by", "up_to", "labels", "record"):  # these are keyed by what the data holds
            yield from _keys(item, f"{above}{key}.")
    for item in value if isinstance(value, list) else ():
        yield from _keys(item, above)


def json_keys(backbone):
    """Runs each command in the present folder."""
    records = example_records()["test"][:16]
    write("data.jsonl", records)
    write("bad.jsonl", [{"state": "s"}, *[{"id": 1, **records[0]}] * 2])
    found = {}
    for argv in [*COMMANDS, ["check-backbone", backbone]]:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main([*argv, "--json"])
        found[argv[0]] = sorted(set(_keys(json.loads(printed.getvalue()))))
    return found


if __name__ == "__main__":
    import os

    from .zoo import save_backbone

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        parts = {"signatures": signatures(), "flags": flags(), "json": json_keys(save_backbone("llama", "backbone"))}
    lines = [f" {json.dumps(f'{part}/{key}')}: {json.dumps(parts[part][key])}" for part in parts for key in parts[part]]
    print("{\n" + ",\n".join(lines) + "\n}")
