"""Each function adds the flags of one command, the usual ones first. Its docstring is the help, with an example."""

import argparse
import dataclasses
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from ..training.options import RunOptions
from . import flags

_USUAL = ("backbone", "error_rate", "freeze_backbone", "lora_rank", "example")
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


def _add_run_option(add: Callable[..., object], option: dataclasses.Field[Any]) -> None:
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


def validate(parser: ArgumentParser) -> None:
    """List every problem in a data set, in one pass.

    jev-dataset validate data

    Problems are grouped by cause. The exit status is 1 if any record is bad; warnings alone leave it at 0.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--rejects", metavar="FILE", help="save the bad records' lines, as they were written")
    add("--limit", type=flags.positive, metavar="N", help="list N of each cause (default: all errors, 10 warnings)")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_reading(parser, "all", skip=False)


def stats(parser: ArgumentParser) -> None:
    """Count a data set's types, options, labels and teachers.

    jev-dataset stats data --backbone HuggingFaceTB/SmolLM2-135M

    With --backbone it also shows token lengths, what the limits would cut or split, and limits that would fit.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--backbone", metavar="NAME", help="a backbone, a trained model, or `tiny`")
    add("--completions", action="store_true", help="DATA is a file of context/completion pairs")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "all")


def show(parser: ArgumentParser) -> None:
    """Print a record as the model sees it: tokens by segment, their positions, and the mask.

    jev-dataset show data/train.jsonl --index 3
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--index", type=int, metavar="N", help="which record, counting from 0")
    add("--backbone", metavar="NAME", help="a backbone or a trained model (default: tiny, which reads bytes)")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "train")


def convert(parser: ArgumentParser) -> None:
    """Write records in another dialect or as Parquet, or make them from a table.

    jev-dataset convert tickets.csv --questions questions.yaml -o tickets.jsonl

    The extension of OUT picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst. With no
    extension it is a folder of Parquet parts. It may be at an address, such as hf://datasets/org/name/parts.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="OUT", help="for several splits, put {split} in the name")
    add("--to", choices=("jev", "kev", "gold"), help="the dialect to write (default: jev)")
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_reading(parser, "all")


def split(parser: ArgumentParser) -> None:
    """Split records into train, validation and test.

    jev-dataset split tickets.jsonl -o data

    A seeded hash decides, so records keep their side when the file grows. No group or near copy is on two sides.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--validation", type=flags.share, metavar="SHARE", help="default: 0.1")
    add("--test", type=flags.share, metavar="SHARE", help="default: 0.1, or 0 with --hold-out")
    add("--seed", type=int, help="default: 0")
    add(
        "--group-by",
        metavar="FIELD",
        help="keep records with the same value together, as in _meta.user (default: group_id or _meta.group_id)",
    )
    add("--hold-out", action="append", metavar="SOURCE", help="put a whole source in test; repeatable")
    add("--format", choices=("jsonl", "jsonl.gz", "parquet"), help="default: jsonl")
    flags.add_json(parser)
    flags.add_reading(parser, "train")


def mix(parser: ArgumentParser) -> None:
    """Build one corpus from many sources, as Parquet.

    jev-dataset mix corpus.yaml -o corpus

    It drops repeated records and near copies of evaluation sets, balances the sources, and reports on each. A flag
    overrides the file's setting of the same name.
    """
    add = parser.add_argument
    add("sources", metavar="CORPUS", help="a YAML file that lists the sources")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--max-records", type=flags.positive, metavar="N", help="the cap of each source that has none of its own")
    add("--balance", choices=("sqrt",), help="give each source a share by the square root of its size")
    add("--size", type=flags.positive, metavar="N", help="the most training records in all")
    add("--exclude", action="append", metavar="DATA", help="an evaluation set, whose near copies go; repeatable")
    add("--copies", metavar="FILE", help="list each excluded record beside the one that it copies, as JSON Lines")
    add("--hold-out", action="append", metavar="SOURCE", help="put a whole source in validation; repeatable")
    add("--derive-nouls", type=flags.share, metavar="SHARE", help="of labelled choices that also give a noul")
    add("--seed", type=int, help="default: 0")
    flags.add_num_proc(parser)
    flags.add_json(parser)


def push(parser: ArgumentParser) -> None:
    """Publish records on the Hub, as Parquet shards and a card.

    jev-dataset push week-12.jsonl org/corpus --append

    Plain load_dataset opens the result. A push replaces only the same splits of one config, and our part of the card.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("repo", metavar="ORG/NAME", help="the data set's id on the Hub")
    add("--config-name", metavar="NAME", help="the config to write (default: default)")
    add("--append", action="store_true", help="add the records after those that are there")
    add("--revision", metavar="BRANCH", help="the branch to write to (default: main)")
    add("--create-pr", action="store_true", help="open a pull request")
    add("--max-shard-size", metavar="SIZE", help="before compression (default: 500MB)")
    add("--private", action="store_true", default=None, help="if the repository is new, make it private")
    add("--dry-run", metavar="DIR", help="write the same files to a new folder, and send nothing")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_reading(parser, "all")


def encode(parser: ArgumentParser) -> None:
    """Encode records once, for `train` to take as they are.

    jev-dataset encode data --backbone HuggingFaceTB/SmolLM2-135M -o encoded
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="the folder of the shards")
    add("--backbone", required=True, metavar="NAME", help="a backbone, a trained model, or `tiny`")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser)


def check_backbone(parser: ArgumentParser) -> None:
    """Show how a backbone would be run, and measure that it is exact.

    jev-dataset check-backbone HuggingFaceTB/SmolLM2-135M

    The error is against each question asked alone, and the leak is how far a question moves when the others change.
    Both are measured in fp32 on the last hidden states, relative to the largest one.
    """
    add = parser.add_argument
    add("name", metavar="NAME", help="a Hub id or a folder")
    flags.add_json(parser)
    flags.add_model(parser)


def train(parser: ArgumentParser) -> None:
    """Train a decision model.

    jev-dataset train tickets.csv --questions questions.yaml --backbone sentence-transformers/all-MiniLM-L6-v2 -o model

    It fits a temperature on the validation split, and closes with a table for the test split, or else the validation
    split. Every flag of transformers' TrainingArguments works too, such as --bf16, --max-steps or
    --resume-from-checkpoint (which also takes "last"). With packing, a batch size counts packs.
    """
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help=f"{flags.DATA_HELP}; or the output of `encode`")
    add("--output-dir", "--output_dir", "-o", metavar="DIR", help="where the model goes")
    more = parser.add_argument_group("more about the run").add_argument
    for option in dataclasses.fields(RunOptions):
        _add_run_option(add if option.name in _USUAL else more, option)
    add("--num-train-epochs", "--num_train_epochs", type=float, metavar="N", help="default: 1 to 8, more for less data")
    add("--learning-rate", "--learning_rate", type=float, metavar="RATE", help="default: by layout and backbone")
    add("--labels", action="append", metavar="FILE", help="a file from `review`, with labels filled in; repeatable")
    more(
        "--source",
        type=_source,
        action="append",
        metavar="DATA[,KEY=VALUE]",
        help="one more source, with any of weight, teacher-mix, max-records, name, split, questions, config; repeat it",
    )
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser)
    flags.add_reading(parser)


def parse_train(argv: list[str]) -> dict[str, Any]:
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


def predict(parser: ArgumentParser) -> None:
    """Answer records or a table's rows, in their order.

    jev-dataset predict model new.csv -o answered.csv

    A .csv, .tsv, .xlsx or .parquet FILE gets the data's own columns, and for each question its answer, its probability
    and whether it needs review. Any other gets one System One response a line.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", metavar="FILE", help="default: standard output")
    add("--explain", action="store_true", help="give each answer the passages that it rests on")
    add("--examples", metavar="DATA", help="labelled data; each response gets the three rows most like its text")
    flags.add_shards(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def evaluate(parser: ArgumentParser) -> None:
    """Score a model, or a file of saved responses, and find a threshold.

    jev-dataset evaluate model data --report report.html

    It reports accuracy, NLL, Brier, ECE, F1 for nouls, MAE and RPS for scores, and coverage at an error rate: overall
    and by group, beside the label-frequency baseline, with 95% intervals that resample records.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hub id, a server's URL, or responses")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--error-rate", type=flags.share, metavar="RATE", help="among automated answers (default: 0.05)")
    add("--compare", metavar="OTHER", help="a second MODEL, for a paired interval of the difference")
    add("--report", metavar="HTML", help="write a page with plots, confusion tables and the most confident mistakes")
    add = parser.add_argument_group("more about the evaluation").add_argument
    add("--changes", metavar="FILE", help="with --compare, write the rows whose answer differs")
    add("--off-topic", metavar="DATA", help="texts that fit no option: how many are sent to review?")
    add("--resamples", type=int, metavar="N", help="bootstrap samples (default: 200; 0 for no intervals)")
    add("--reorder", type=int, metavar="N", help="records to ask again with reversed options (default: 200)")
    add("--seed", type=int, help="default: 0")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or test")


def calibrate(parser: ArgumentParser) -> None:
    """Fit a temperature on held-out data, and store it with the model.

    jev-dataset calibrate model sample.csv --error-rate 0.05
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder; with -o, also a Hub id or a backbone")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", metavar="DIR", help="save a calibrated copy here, as an untrained backbone needs")
    add("--unfamiliar-rate", type=flags.share, metavar="RATE", help="ordinary texts to review as unfamiliar (0.05)")
    add("--off-topic", metavar="DATA", help="texts that fit no option, to choose that rate by")
    add("--by-type", action="store_true", help="one temperature for each question type")
    add("--error-rate", type=flags.share, metavar="RATE", help="also store each question's safe threshold at this rate")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or validation")


def label(parser: ArgumentParser) -> None:
    """Write a model's probabilities into records as their teacher.

    jev-dataset label teacher texts.csv --questions questions.yaml -o taught.jsonl

    All else stays as it is. It streams; after a kill, the same command goes on where it stopped.
    """
    add = parser.add_argument
    add("teacher", metavar="MODEL", help="a folder, a Hub id, or a server's URL")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--only", action="append", metavar="QUESTION", help="answer this question and leave the others; repeatable")
    add(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .jsonl, .jsonl.gz or .parquet file, or a folder of parts",
    )
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or train")


def review(parser: ArgumentParser) -> None:
    """Rank labels that are probably wrong, or records that are worth labelling next.

    jev-dataset review texts.csv --model model -o next.csv
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--backbone", metavar="NAME", help="an encoder, to check each label against the other records")
    add("--model", metavar="MODEL", help="a trained model, to rank the unlabelled records")
    add("-o", "--output", metavar="FILE", help="a .csv, .xlsx, .parquet or .jsonl file")
    add("--labels", action="append", metavar="FILE", help="an earlier review that was filled in; repeatable")
    add("--limit", type=flags.positive, metavar="N", help="the most rows to keep (default: 10000)")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or train")


def drift(parser: ArgumentParser) -> None:
    """Test whether unlabelled traffic has changed since the model was calibrated.

    jev-dataset drift model last-week.csv --report drift.html

    The exit status is 1 if it has, and 2 after an error. It also shows groups of unfamiliar texts, to add as classes.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--report", metavar="HTML", help="write a page with plots")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def rename(parser: ArgumentParser) -> None:
    """Give options new names, or merge them, with no training.

    jev-dataset rename model 'team: {Cards: Billing}' -o renamed
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("names", metavar="NAMES", help="YAML such as 'team: {Fraud: Trust, Cards: Billing}', or a file of it")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    flags.add_json(parser)
    flags.add_model(parser, weights=False)


def export(parser: ArgumentParser) -> None:
    """Export a model to ONNX, to run without torch, or a letters model to llama.cpp.

    jev-dataset export model -o exported
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("-o", "--output", required=True, metavar="OUT", help="a new or empty folder, or with --gguf a file")
    add("--gguf", metavar="FILE", help="what llama.cpp's converter made of the model")
    add("--questions", metavar="YAML", help="the questions to build in (default: the model's own)")
    add("--int8", action="store_true", help="quantise the weights, and count the answers that change")
    add("--data", metavar="DATA", help="check on these states (default: texts made from the questions)")
    flags.add_json(parser)
    flags.add_model(parser, weights=False)


def serve(parser: ArgumentParser) -> None:
    """Answer requests at /v1/systemone and /v1/decisions. If JEV_API_KEY is set, they must bring that key.

    jev-dataset serve model --port 8000
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model, an export, a sentence encoder or a language model")
    add("--host", help="default: localhost")
    add("--port", type=flags.positive, help="default: 8000")
    flags.add_predictor(parser)


def import_(parser: ArgumentParser) -> None:
    """Turn a Kev or K2-Type checkpoint into a model that the other commands take.

    jev-dataset import kev-checkpoint -o model
    """
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or a Hub id")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--base", metavar="NAME", help="for Kev: a copy of the base that head.pt names")
    flags.add_json(parser)
    flags.add_model(parser)
