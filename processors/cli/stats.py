"""Count a data set's types, options, labels and teachers.

With --backbone it also shows token lengths, what the limits would cut or split, and limits that would fit.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--backbone", metavar="NAME", help="a backbone, a trained model, or `tiny`")
    parser.add_argument("--completions", action="store_true", help="DATA is a file of context/completion pairs")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "all")


def run(**options: Any) -> flags.Printable:
    if "backbone" in options or options.get("completions"):
        from .. import stats

        return stats(**options)
    import jev_dataset  # without a backbone there is no need to wait for transformers

    return jev_dataset.stats(**{name: options[name] for name in options if name in ("data", *flags.READING)})
