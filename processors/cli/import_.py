"""Turn a Kev or K2-Type checkpoint into a model that the other commands take."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a Hub id")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--base", metavar="NAME", help="for Kev: a copy of the base that head.pt names")
    flags.add_json(parser)
    flags.add_model(parser)


def run(**options: Any) -> flags.Printable:
    from .. import import_checkpoint

    return import_checkpoint(**options)
