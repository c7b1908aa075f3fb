"""Train a decision model.

It fits a temperature on the validation split, and closes with a table for the test split, or else the validation
split. Every flag of transformers' TrainingArguments works too, such as --bf16, --max-steps or
--resume-from-checkpoint (which also takes "last"). With packing, a batch size counts packed rows.
"""

import argparse
import contextlib
import json
import sys
from typing import Any

from . import flags

_EXAMPLE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
_EXAMPLE_MESSAGE = "I am really annoyed! You billed me twice. Please fix this right now."
_DEFAULTS = {
    "warmup_steps": 0.1,
    "logging_steps": 20,
    "logging_nan_inf_filter": False,  # it waits for the device at every step, and hides a loss that is not finite
    "save_steps": 1000,
    "save_total_limit": 2,
    "report_to": "none",
}


def _source(text: str) -> dict[str, Any]:
    source: dict[str, Any] = {}
    while (parts := text.rpartition(",")) and (pair := parts[2].partition("="))[1] and parts[1]:
        key, text = pair[0].replace("-", "_"), parts[0]
        if key not in ("weight", "teacher_mix") or (key == "weight" and not 0 < float(pair[2]) < float("inf")):
            raise argparse.ArgumentTypeError(f"{parts[2]!r} is neither weight=W with W above 0, nor teacher-mix=A")
        source[key] = float(pair[2]) if key == "weight" else flags.share(pair[2])
    return {"data": text, **source}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help=f"{flags.DATA_HELP}; or the output of `encode`")
    add(
        "--source",
        type=_source,
        action="append",
        default=[],
        metavar="DATA[,weight=W][,teacher-mix=A]",
        help="one more source; repeat it",
    )
    add("--example", action="store_true", help="train on the small synthetic data set that ships with the package")
    add("--backbone", metavar="NAME", help="a Hub id or a folder, or `tiny` for a small decoder from scratch")
    add("--init-from", metavar="MODEL", help="continue from a trained decision model")
    add("--output-dir", "--output_dir", "-o", metavar="DIR", help="where the model goes")
    add(
        "--num-train-epochs",
        "--num_train_epochs",
        type=float,
        metavar="N",
        help="default: 1 to 5, to make about 1,000 steps",
    )
    add("--learning-rate", "--learning_rate", type=float, metavar="RATE", help="default: 1e-4, less on wide backbones")
    add("--head-learning-rate", type=float, metavar="RATE", help="default: ten times the backbone's, at most 1e-3")
    add("--lora-rank", type=flags.positive, metavar="R", help="train a LoRA adapter, the head and the markers only")
    add("--dropout", type=flags.share, default=0.0, metavar="P", help="the backbone's dropout in this run (default: 0)")
    add("--teacher-mix", type=flags.share, metavar="A", help="train on A*gold + (1-A)*teacher")
    add("--max-options", type=flags.positive, metavar="N", help="train each choice on a fresh sample of N options")
    add("--no-shuffle-options", dest="shuffle_options", action="store_false", help="keep the options' order")
    add("--token-budget", type=flags.positive, metavar="N", help="tokens in a packed row (default: by data and device)")
    add("--no-packing", dest="packing", action="store_false", help="one record a row, 8 rows a batch")
    add("--streaming", action="store_true", help="read the training data on demand; needs --max-steps")
    add("--eval-split", metavar="SPLIT", help="the split of the closing table; `validation` leaves test unread")
    add("--num-proc", type=flags.positive, metavar="N", help="processes for loading and encoding")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser)
    flags.add_reading(parser)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, Any]:
    import dataclasses

    import torch
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(
        TrainingArguments,
        prog="jev-dataset train",
        conflict_handler="resolve",
        allow_abbrev=False,
        usage=argparse.SUPPRESS,
    )
    add_arguments(parser)
    parser.set_defaults(**_DEFAULTS, per_device_train_batch_size=None, per_device_eval_batch_size=None)
    args = parser.parse_args(argv)
    if args.example:
        args.output_dir = args.output_dir or "jev-example"
        args.backbone = args.backbone or (None if args.init_from else _EXAMPLE_BACKBONE)
        if args.backbone != "tiny" and args.num_train_epochs is None:
            args.num_train_epochs = 3
    if args.example == bool(args.data or args.source):
        parser.error("give DATA, or --example")
    if bool(args.backbone) == bool(args.init_from):
        parser.error("give --backbone, or --init-from")
    if not args.output_dir:
        parser.error("give --output-dir")
    names = {field.name for field in dataclasses.fields(TrainingArguments) if field.init}
    values = {name: value for name, value in vars(args).items() if name in names and value is not None}
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        values.setdefault(name, 1 if args.packing else 8)
    if not torch.accelerator.is_available():
        values.update(use_cpu=True, dataloader_pin_memory=False)  # without use_cpu, CPU ranks each train alone
    return args, TrainingArguments(**values)


def _print(result: dict[str, Any]) -> None:
    from . import terminal

    if metrics := result["metrics"]:
        groups = metrics["by"]["question"] if len(metrics["by"]["question"]) <= 12 else metrics["by"]["type"]
        title = f"The {result['split']} split"
        terminal.print_beside_baseline(
            title, "question", {**groups, "(all)": metrics}, ("accuracy", "nll", "brier", "ece", "f1")
        )
    else:
        terminal.say(
            "The model was not scored, for want of a labelled validation or test split; `jev-dataset split` makes them."
        )
    if result["temperatures"]:
        terminal.say(f"Temperature {result['temperatures']['choice']:.3f}, fitted on the validation split.")
    if "example" in result:
        terminal.say(f"The example's data is synthetic. Asked about a new message, {_EXAMPLE_MESSAGE!r}:")
        for name, answer in result["example"]["answers"].items():
            terminal.say(
                f"  {name}: "
                f"{json.dumps(json.loads(json.dumps(answer), parse_float=lambda text: round(float(text), 3)))}"
            )
    terminal.say(f"Saved to {result['output_dir']}")


def run(outer: argparse.Namespace) -> None:
    args, arguments = _parse(outer.argv)
    outer.data = args.data
    from jev_dataset.example import example_records

    from ..prediction import Predictor
    from ..training.recipe import Recipe, Source
    from ..training.run import train
    from .terminal import print_json

    sources = [Source(example_records())] if args.example else [Source(args.data)] if args.data else []
    copied = (
        "backbone",
        "init_from",
        "tokenizer",
        "streaming",
        "packing",
        "token_budget",
        "shuffle_options",
        "teacher_mix",
        "max_options",
        "lora_rank",
        "dropout",
        "learning_rate",
        "head_learning_rate",
        "eval_split",
    )
    recipe = Recipe(
        sources + [Source(**source) for source in args.source],
        load_options=flags.loading(args),
        processor_options=flags.processor(args),
        model_options=flags.model(args),
        epochs=args.num_train_epochs,
        **{name: getattr(args, name) for name in copied},
    )
    with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its logs
        result = train(recipe, arguments)
    if result is None:
        return
    if args.example:
        request = {"state": _EXAMPLE_MESSAGE, "questions": sources[0].data["test"][0]["questions"]}
        result["example"] = Predictor.from_pretrained(args.output_dir, trust_remote_code=bool(args.trust_remote_code))(
            request
        )
    if args.json:
        print_json(result)
    else:
        _print(result)
