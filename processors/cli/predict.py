"""Answer records: one System One response a line, in input order."""

import argparse
import json

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def run(args: argparse.Namespace) -> None:
    from jev_dataset.outputs import staged_file
    from jev_dataset.reading import valid
    from jev_dataset.schema import to_tables
    from jev_dataset.writing import json_writer

    from ..prediction import Predictor
    from .inputs import one_split, progress, protect_inputs

    if args.output:
        protect_inputs(args.output, args, args.model)
        if args.output.lower().endswith(".parquet"):
            raise ValueError("responses are written as JSON; give a .jsonl file")
    entries = one_split(args, "test")
    predictor = Predictor.from_pretrained(args.model, **flags.model(args))
    tables = (table.slice(start, 128) for table in to_tables(valid(entries)) for start in range(0, len(table), 128))
    responses = (response for found in predictor.stream_logits(tables) for response in predictor.responses(found))
    if not args.output:
        for response in responses:
            print(json.dumps(response))
        return
    with staged_file(args.output) as path, json_writer(path, lines_only=True) as write:
        for response in progress(responses, "Answering"):
            write(response)
