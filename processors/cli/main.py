"""The entry point: picks a command, and turns bad input into a message."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

COMMANDS = (
    "validate", "stats", "show", "convert", "split", "push", "encode",
    "check-backbone", "train", "predict", "evaluate", "calibrate", "label",
)  # fmt: skip


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jev-dataset", description="Audit jev records, and train decision models on them."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f".{name.replace('-', '_')}", __package__)
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.splitlines()[0], description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _report(kind: str, message: object) -> None:
    from jev_dataset.markdown import printable

    print(f"{kind}: {printable(str(message), keep=chr(10))}", file=sys.stderr)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _report("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown and args.command != "train":  # train parses again, with the flags of TrainingArguments
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.argv = argv[1:]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        from huggingface_hub.errors import HfHubHTTPError

        unreadable = type(error).__module__.startswith(("httpx", "safetensors"))  # no network, or damaged weights
        if os.environ.get("JEV_TRACEBACK") or not (
            unreadable or isinstance(error, ValueError | OSError | HfHubHTTPError)
        ):
            raise
        if getattr(error, "record", None) is not None:
            from .inputs import locate

            locate(error, args)
        _report("error", error)
        return 1
