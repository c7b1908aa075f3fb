"""The commands that work on records. Each function adds the flags of one, and its docstring is the help."""

from argparse import ArgumentParser

from . import flags


def validate(parser: ArgumentParser) -> None:
    """List every problem in a data set, in one pass.

    Problems are grouped by cause. The exit status is 1 if any record is bad; warnings alone leave it at 0.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--rejects", metavar="FILE", help="save the bad records' lines, as they were written")
    add("--limit", type=flags.positive, metavar="N", help="list N of each cause (default: all errors, 10 warnings)")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_reading(parser, "all", skip=False)


def stats(parser: ArgumentParser) -> None:
    """Count a data set's types, options, labels and teachers.

    With --backbone it also shows token lengths, what the limits would cut or split, and limits that would fit.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--backbone", metavar="NAME", help="a backbone, a trained model, or `tiny`")
    add("--completions", action="store_true", help="DATA is a file of context/completion pairs")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "all")


def show(parser: ArgumentParser) -> None:
    """Print a record as the model sees it: tokens by segment, their positions, and the mask."""
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--index", type=int, metavar="N", help="which record, counting from 0")
    add("--backbone", metavar="NAME", help="a backbone or a trained model (default: tiny, which reads bytes)")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "train")


def convert(parser: ArgumentParser) -> None:
    """Write records in another dialect or as Parquet, or make them from a table.

    The extension of OUT picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst. With no
    extension it is a folder of Parquet parts. It may be at an address, such as hf://datasets/org/name/parts.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="OUT", help="for several splits, put {split} in the name")
    add("--to", choices=("jev", "kev", "gold"), help="the dialect to write (default: jev)")
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_reading(parser, "all")


def split(parser: ArgumentParser) -> None:
    """Split records into train, validation and test.

    A seeded hash decides, so records keep their side when the file grows. No group or near copy is on two sides.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--validation", type=flags.share, metavar="SHARE", help="default: 0.1")
    add("--test", type=flags.share, metavar="SHARE", help="default: 0.1, or 0 with --hold-out")
    add("--seed", type=int, help="default: 0")
    add(
        "--group-by",
        metavar="FIELD",
        help="keep records with the same value together, as in _meta.user (default: group_id or _meta.group_id)",
    )
    add("--hold-out", action="append", metavar="SOURCE", help="put a whole source in test; repeatable")
    add("--format", choices=("jsonl", "jsonl.gz", "parquet"), help="default: jsonl")
    flags.add_json(parser)
    flags.add_reading(parser, "train")


def mix(parser: ArgumentParser) -> None:
    """Build one corpus from many sources, as Parquet.

    It drops repeated records and near copies of evaluation sets, balances the sources, and reports on each. A flag
    overrides the file's setting of the same name.
    """
    add = parser.add_argument
    add("sources", metavar="CORPUS", help="a YAML file that lists the sources")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--max-records", type=flags.positive, metavar="N", help="the cap of each source that has none of its own")
    add("--balance", choices=("sqrt",), help="give each source a share by the square root of its size")
    add("--size", type=flags.positive, metavar="N", help="the most training records in all")
    add("--exclude", action="append", metavar="DATA", help="an evaluation set, whose near copies go; repeatable")
    add("--copies", metavar="FILE", help="list each excluded record beside the one that it copies, as JSON Lines")
    add("--hold-out", action="append", metavar="SOURCE", help="put a whole source in validation; repeatable")
    add("--derive-nouls", type=flags.share, metavar="SHARE", help="of labelled choices that also give a noul")
    add("--seed", type=int, help="default: 0")
    flags.add_num_proc(parser)
    flags.add_json(parser)


def push(parser: ArgumentParser) -> None:
    """Publish records on the Hub, as Parquet shards and a card.

    Plain load_dataset opens the result. A push replaces only the same splits of one config, and our part of the card.
    """
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("repo", metavar="ORG/NAME", help="the data set's id on the Hub")
    add("--config-name", metavar="NAME", help="the config to write (default: default)")
    add("--append", action="store_true", help="add the records after those that are there")
    add("--revision", metavar="BRANCH", help="the branch to write to (default: main)")
    add("--create-pr", action="store_true", help="open a pull request")
    add("--max-shard-size", metavar="SIZE", help="before compression (default: 500MB)")
    add("--private", action="store_true", default=None, help="if the repository is new, make it private")
    add("--dry-run", metavar="DIR", help="write the same files to a new folder, and send nothing")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_reading(parser, "all")


def encode(parser: ArgumentParser) -> None:
    """Encode records once, for `train` to take as they are."""
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="the folder of the shards")
    add("--backbone", required=True, metavar="NAME", help="a backbone, a trained model, or `tiny`")
    flags.add_num_proc(parser)
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser)
