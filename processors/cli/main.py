"""The entry point: picks a command, and turns bad input into a message."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from keyword import iskeyword
from typing import Any

from . import flags, train

COMMANDS = (
    "validate", "stats", "show", "convert", "split", "push", "encode",
    "check-backbone", "train", "predict", "evaluate", "calibrate", "label", "review", "export", "serve", "import",
)  # fmt: skip


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jev-dataset", description="Audit jev records, and train decision models on them."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f".{name.replace('-', '_')}" + "_" * iskeyword(name), __package__)
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.splitlines()[0], description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _report(kind: str, message: Exception | str) -> None:
    from jev_dataset.display.terminal import printable

    print(f"{kind}: {printable(str(message), keep=chr(10))}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _report("warning", message)


def _run(run: Callable[..., flags.Printable | None], json: bool = False, **options: Any) -> int:
    from jev_dataset.errors import naming_flags

    with warnings.catch_warnings(), naming_flags():
        warnings.showwarning = _show_warning
        result = run(**options)
        if result is not None and json:
            result.write_json(sys.stdout)
        elif result is not None:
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
    if unknown and command != "train":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return _run(train.run, **train.parse(argv[1:])) if command == "train" else _run(**options)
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
        _report("error", error)
        return 1
