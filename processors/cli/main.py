"""The entry point: picks a command, and turns bad input into a message."""

import argparse
import inspect
import io
import json
import os
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

from . import commands, flags

# By job, each command's flags and the public function that takes them as its keywords.
_JOBS = {
    "check and prepare data": {
        "validate": (commands.validate, "jev_dataset.validate"),
        "stats": (commands.stats, "processors.stats"),
        "show": (commands.show, "processors.show"),
        "convert": (commands.convert, "jev_dataset.save"),
        "split": (commands.split, "jev_dataset.split"),
    },
    "build a corpus": {
        "mix": (commands.mix, "jev_dataset.mix"),
        "push": (commands.push, "jev_dataset.push"),
        "encode": (commands.encode, "processors.encode"),
    },
    "get labels": {
        "label": (commands.label, "processors.label"),
        "review": (commands.review, "processors.review"),
    },
    "make a model": {
        "train": (commands.train, "processors.train"),
        "check-backbone": (commands.check_backbone, "processors.check_backbone"),
        "import": (commands.import_, "processors.import_checkpoint"),
    },
    "measure it": {
        "evaluate": (commands.evaluate, "processors.evaluate"),
        "calibrate": (commands.calibrate, "processors.calibrate"),
    },
    "use it": {
        "predict": (commands.predict, "processors.predict"),
        "export": (commands.export, "processors.export"),
        "serve": (commands.serve, "processors.serve"),
        "drift": (commands.drift, "processors.drift"),
        "rename": (commands.rename, "processors.rename"),
    },
}
COMMANDS = {name: command for job in _JOBS.values() for name, command in job.items()}


class _Help(argparse.RawDescriptionHelpFormatter):
    """Keeps descriptions as they are written, and leaves the optional flags out of the usage line."""

    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *rest: Any, **more: Any) -> None:
        super().add_usage(usage, [action for action in actions if action.required or not action.option_strings], [])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jev-dataset", formatter_class=_Help)
    parsers = parser.add_subparsers(
        prog=parser.prog, dest="command", required=True, metavar="COMMAND", help="each has its own --help"
    )
    parser.description = "Check jev records, and train decision models on them."
    for job, members in _JOBS.items():
        parser.description += f"\n\n{job}:"
        for name, (add_flags, _) in members.items():
            summary, example, *details = (inspect.getdoc(add_flags) or "").split("\n\n")
            parser.description += f"\n  {name:<16}{summary}"
            about = "\n\n".join([summary, f"example:\n  {example}", *(textwrap.fill(text, 100) for text in details)])
            add_flags(parsers.add_parser(name, description=about, formatter_class=_Help, allow_abbrev=False))
    return parser


def _report(kind: str, message: Exception | str) -> None:
    from jev_dataset.display import printable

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
        return _run(command, commands.parse_train(argv[1:]) if command == "train" else options)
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
