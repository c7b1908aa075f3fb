"""Score a model, or a file of saved responses, and find a threshold.

It reports accuracy, NLL, Brier, ECE, F1 for nouls, MAE and RPS for scores, and coverage at an error rate: overall
and by group, beside the label-frequency baseline, with 95% intervals that resample records.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hub id, a chat model, a server's URL, or a file of responses")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--error-rate", type=flags.share, metavar="RATE", help="among automated answers (default: 0.05)")
    add("--compare", metavar="OTHER", help="a second MODEL, for a paired interval of the difference")
    add("--report", metavar="HTML", help="write a page with plots, confusion tables and the most confident mistakes")
    add("--resamples", type=int, metavar="N", help="bootstrap samples (default: 200; 0 for no intervals)")
    add(
        "--reorder",
        type=int,
        metavar="N",
        help="records to ask again with reversed options (default: 200)",
    )
    add("--seed", type=int, help="default: 0")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or test")


def run(**options: Any) -> flags.Printable:
    from .. import evaluate

    return evaluate(**options)
