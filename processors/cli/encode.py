"""Encode records once, for `train` to take as they are.

Machines can share the work: give each the same DIR and --num-shards, and its own --shard-index.
"""

import argparse

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", "--output-dir", required=True, metavar="DIR", help="the folder of the shards")
    parser.add_argument("--backbone", required=True, metavar="NAME", help="a backbone, a trained model, or `tiny`")
    parser.add_argument("--num-shards", type=flags.positive, default=1, metavar="N", help="default: 1")
    parser.add_argument("--shard-index", type=int, metavar="I", help="from 0 to N-1 (default: all, one after another)")
    parser.add_argument("--num-proc", type=flags.positive, metavar="N", help="processes for loading and encoding")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from jev_dataset import load
    from jev_dataset.outputs import refuse_overwrite

    from ..encoded import write_shard
    from ..encoding.stats import TokenStats
    from .inputs import processor_for
    from .terminal import print_json, say

    refuse_overwrite(args.output, [args.data, args.backbone])
    data, processor = load(args.data, **flags.loading(args)), processor_for(args)
    shards = range(args.num_shards) if args.shard_index is None else [args.shard_index]
    stats = sum(
        (write_shard(data, processor, args.output, index, args.num_shards, args.num_proc) for index in shards),
        TokenStats(),
    )
    if args.json:
        print_json({"output": args.output, "token_stats": vars(stats)})
    else:
        say(f"Encoded {stats.processed:,} records as {stats.num_tokens:,} tokens in {args.output}")
