"""Export a model with its questions to ONNX, to run on onnxruntime and tokenizers alone."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--questions", metavar="YAML", help="the questions to build in (default: the model's own)")
    add("--int8", action="store_true", help="quantise the weights, and count the answers that change")
    add("--data", metavar="DATA", help="check on these states (default: texts made from the questions)")
    flags.add_json(parser)
    flags.add_model(parser, weights=False)


def run(**options: Any) -> flags.Printable:
    from .. import export

    return export(**options)
