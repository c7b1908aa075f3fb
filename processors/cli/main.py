"""The entry point: picks a command, and turns bad input into a message."""

import argparse
import inspect
import io
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from . import flags, models, records, train

# Each command's flags, and the public function that takes them as its keywords.
COMMANDS = {
    "validate": (records.validate, "jev_dataset.validate"),
    "stats": (records.stats, "processors.stats"),
    "show": (records.show, "processors.show"),
    "convert": (records.convert, "jev_dataset.save"),
    "split": (records.split, "jev_dataset.split"),
    "mix": (records.mix, "jev_dataset.mix"),
    "push": (records.push, "jev_dataset.push"),
    "encode": (records.encode, "processors.encode"),
    "check-backbone": (models.check_backbone, "processors.check_backbone"),
    "train": (train.train, "processors.train"),
    "predict": (models.predict, "processors.predict"),
    "evaluate": (models.evaluate, "processors.evaluate"),
    "calibrate": (models.calibrate, "processors.calibrate"),
    "label": (models.label, "processors.label"),
    "review": (models.review, "processors.review"),
    "drift": (models.drift, "processors.drift"),
    "rename": (models.rename, "processors.rename"),
    "export": (models.export, "processors.export"),
    "serve": (models.serve, "processors.serve"),
    "import": (models.import_, "processors.import_checkpoint"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jev-dataset", description="Audit jev records, and train decision models on them."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, _) in COMMANDS.items():
        about = inspect.getdoc(add_flags) or ""
        add_flags(commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False))
    return parser


def _report(kind: str, message: Exception | str) -> None:
    from jev_dataset.display.terminal import printable

    print(f"{kind}: {printable(str(message), keep=chr(10))}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _report("warning", message)


def _run(command: str, options: dict[str, Any]) -> int:
    from jev_dataset.errors import naming_flags

    as_json = options.pop("json", False)
    (package, _, name) = COMMANDS[command][1].partition(".")
    if command == "stats" and not ("backbone" in options or options["completions"]):  # no need to wait for transformers
        package = "jev_dataset"
        options = {key: options[key] for key in options if key in ("data", *flags.READING)}
    with warnings.catch_warnings(), naming_flags():
        warnings.showwarning = _show_warning
        result = getattr(import_module(package), name)(**options)
        if isinstance(result, Iterator):
            sys.stdout.writelines(json.dumps(response) + "\n" for response in result)
        elif result is not None and as_json:
            result.write_json(sys.stdout)
        elif result is not None and command != "predict":  # whose standard output is for responses alone
            result.show()
    return 0 if getattr(result, "ok", True) else 1


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot show every character
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    options = flags.given(args)
    command = options.pop("command")
    if "num_shards" in vars(args) and (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        options.setdefault("num_shards", ranks)  # every rank runs this command, so they must not write one file
    if unknown and command != "train":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return _run(command, train.parse(argv[1:]) if command == "train" else options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        from huggingface_hub.errors import HfHubHTTPError

        unreadable = type(error).__module__.startswith(("httpx", "safetensors"))  # no network, or damaged weights
        is_expected = unreadable or isinstance(error, ValueError | OSError | MemoryError | HfHubHTTPError)
        if is_expected and not os.environ.get("JEV_TRACEBACK"):
            _report("error", "there is not enough memory" if isinstance(error, MemoryError) else error)
        elif command == "drift":
            traceback.print_exc()
        else:
            raise
        return 2 if command == "drift" else 1  # its 1 says that the traffic has changed
