"""Show how a backbone would be run, and measure that it is exact.

The error is against each question asked alone, and the leak is how far a question moves when the others change. Both
are measured in fp32 on the last hidden states, relative to the largest one.
"""

import argparse

from . import flags

_PATHS = {
    "tiles": "packed rows, structured sdpa",
    "mask": "packed rows, dense mask",
    "flex": "packed rows, FlexAttention (probed with the dense mask of the same rule)",
    "rows": "a row for each question",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a Hub id or a folder")
    flags.add_json(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> None:
    from .. import backbones
    from ..modeling.loading import load_backbone
    from ..modeling.probe import choose_path
    from .terminal import print_json, say

    backbone, _ = load_backbone(args.name, flags.model(args))
    path, error, leak, rejected = choose_path(backbone)
    found = {
        "model_type": backbone.config.model_type,
        "path": path.name,
        "two_way": path.two_way,
        "window": backbones.window_of(backbone.config),
        "max_positions": backbones.position_limit(backbone.config, path.offset),
        "isolated_options": path.name != "rows",
        "error": error,
        "leak": leak,
        "rejected": rejected,
    }
    if args.json:
        print_json(found)
        return
    shown = {
        **found,
        "path": f"{path.name}: {_PATHS[path.name]}",
        "error": f"{error:.1e}",
        "leak": f"{leak:.1e}",
        "rejected": "; ".join(rejected) or None,
    }
    for name, value in shown.items():
        say(f"{name.replace('_', ' '):<17}{'none' if value is None else value}")
