"""The flags of `train`, beside those of `TrainingArguments`."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from ..training.options import RunOptions
from . import flags

_READERS: dict[str, Callable[[str], object]] = {"N": flags.positive, "SHARE": flags.share, "RATE": float}


def _weight(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"a weight must be above 0, not {text}")
    return float(text)


_OF_SOURCE: dict[str, Callable[[str], str | float]] = {
    "weight": _weight,
    "teacher_mix": flags.share,
    "max_records": flags.positive,
    **dict.fromkeys(("name", "licence", "split", "questions", "config"), str),
}


def _source(text: str) -> dict[str, str | float]:
    source = {}
    while (parts := text.rpartition(",")) and (pair := parts[2].partition("="))[1] and parts[1]:
        key = pair[0].replace("-", "_")
        text = parts[0]
        if key not in _OF_SOURCE:
            raise argparse.ArgumentTypeError(f"{parts[2]!r} is none of {', '.join(_OF_SOURCE).replace('_', '-')}")
        source[key] = _OF_SOURCE[key](pair[2])
    return {"data": text, **source}


def train(parser: argparse.ArgumentParser) -> None:
    """Train a decision model.

    It fits a temperature on the validation split, and closes with a table for the test split, or else the validation
    split. Every flag of transformers' TrainingArguments works too, such as --bf16, --max-steps or
    --resume-from-checkpoint (which also takes "last"). With packing, a batch size counts packs.
    """
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help=f"{flags.DATA_HELP}; or the output of `encode`")
    add(
        "--source",
        type=_source,
        action="append",
        metavar="DATA[,KEY=VALUE]",
        help="one more source, with any of weight, teacher-mix, max-records, name, split, questions, config; repeat it",
    )
    add("--labels", action="append", metavar="FILE", help="a file from `review`, with labels filled in; repeatable")
    add("--output-dir", "--output_dir", "-o", metavar="DIR", help="where the model goes")
    for option in dataclasses.fields(RunOptions):
        flag = option.name.replace("_", "-")
        value = option.metadata["value"]
        about = option.metadata["help"]
        if option.default is True:
            add(f"--no-{flag}", dest=option.name, action="store_false", help=f"do not {about}")
        elif option.default is False:
            add(f"--{flag}", action="store_true", help=about)
        elif value.islower():
            add(f"--{flag}", choices=value.split(), help=about)
        else:
            add(f"--{flag}", type=_READERS.get(value, str), metavar=value, help=about)
    add("--num-train-epochs", "--num_train_epochs", type=float, metavar="N", help="default: 1 to 8, more for less data")
    add("--learning-rate", "--learning_rate", type=float, metavar="RATE", help="default: by layout and backbone")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser)
    flags.add_reading(parser)


def parse(argv: list[str]) -> dict[str, Any]:
    """Return the flags that were given, among ours and those of `TrainingArguments`."""
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(
        TrainingArguments,
        prog="jev-dataset train",
        conflict_handler="resolve",
        allow_abbrev=False,
        usage=argparse.SUPPRESS,
    )
    train(parser)
    for action in parser._actions:
        action.default = None
    given = flags.given(parser.parse_args(argv))
    if given.get("example", False) == ("data" in given or "source" in given):
        parser.error("give DATA, or --example")
    return given
