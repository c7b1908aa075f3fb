"""Show how a backbone would be run, and measure that it is exact.

The error is against each question asked alone, and the leak is how far a question moves when the others change. Both
are measured in fp32 on the last hidden states, relative to the largest one.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a Hub id or a folder")
    flags.add_json(parser)
    flags.add_model(parser)


def run(**options: Any) -> flags.Printable:
    from .. import check_backbone

    return check_backbone(**options)
