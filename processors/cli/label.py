"""Write a model's probabilities into records as their teacher.

All else stays as it is. It streams; after a kill, the same command goes on where it stopped.
"""

import argparse

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="a .jsonl, .jsonl.gz or .parquet file")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or train")


def run(args: argparse.Namespace) -> None:
    from ..labelling import label
    from ..prediction import Predictor
    from .inputs import one_split, progress, protect_inputs
    from .terminal import print_json, say

    protect_inputs(args.output, args, args.model)
    entries = one_split(args, "train")
    counts = label(
        Predictor.from_pretrained(args.model, **flags.model(args)), progress(entries, "Labelling"), args.output
    )
    if args.json:
        print_json({**counts, "output": args.output})
    else:
        say(
            f"Wrote {counts['records']:,} model-labelled records to {args.output}, {counts['resumed']:,} "
            "of them from an earlier run."
        )
