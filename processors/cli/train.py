"""The flags of `train`, beside those of `TrainingArguments`."""

import argparse
from collections.abc import Callable
from typing import Any

from . import flags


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
    add("--example", action="store_true", help="train on the small synthetic data set that ships with the package")
    add("--backbone", metavar="NAME", help="a Hub id or a folder, or `tiny` for a small decoder from scratch")
    add("--init-from", metavar="MODEL", help="continue from a trained decision model")
    add("--output-dir", "--output_dir", "-o", metavar="DIR", help="where the model goes")
    add("--num-train-epochs", "--num_train_epochs", type=float, metavar="N", help="default: 1 to 8, more for less data")
    add(
        "--learning-rate",
        "--learning_rate",
        type=float,
        metavar="RATE",
        help="default: by layout, and less on large backbones",
    )
    add("--head-learning-rate", type=float, metavar="RATE", help="default: ten times the backbone's, at most 1e-3")
    add("--lora-rank", type=flags.positive, metavar="R", help="train a LoRA adapter, the head and the markers only")
    add("--freeze-backbone", action="store_true", help="fit the head alone; on a bi-encoder that takes one pass")
    add("--drop-tokens", type=flags.share, metavar="P", help="leave out this share of each state's tokens in training")
    add("--dropout", type=flags.share, metavar="P", help="the backbone's dropout in this run (default: 0)")
    add("--teacher-mix", type=flags.share, metavar="A", help="train on A*gold + (1-A)*teacher")
    add("--class-weight", choices=("balanced",), help="let each class count alike in the loss, however rare it is")
    add("--max-options", type=flags.positive, metavar="N", help="train each choice on a fresh sample of N options")
    add("--no-shuffle-options", dest="shuffle_options", action="store_false", help="keep the options' order")
    add("--token-budget", type=flags.positive, metavar="N", help="tokens in a pack (default: by data and device)")
    add("--no-packing", dest="packing", action="store_false", help="do not pack; a batch then has 8 sequences")
    add("--streaming", action="store_true", help="read the training data on demand; needs --max-steps")
    add("--shuffle-buffer", type=flags.positive, metavar="N", help="records of a stream to shuffle (default: 10000)")
    add("--eval-split", metavar="SPLIT", help="the split of the closing table; `validation` leaves test unread")
    add("--error-rate", type=flags.share, metavar="RATE", help="store safe thresholds (default for a table: 0.05)")
    add(
        "--early-stopping",
        type=flags.positive,
        metavar="N",
        help="stop after N validations with no gain; keep the best",
    )
    add("--unfamiliar-rate", type=flags.share, metavar="RATE", help="ordinary texts to review as unfamiliar (0.05)")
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
