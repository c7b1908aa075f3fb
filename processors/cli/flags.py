"""Flags that several commands share. Nothing heavy is imported here, so that `--help` is quick."""

import argparse
from typing import Any

from ..methods import layout_names

DIALECTS = ("jev", "kev", "gold", "expected", "answers", "rows")
APIS = ("systemone", "chat", "decisions")
DATA_HELP = "records or a table: a file, a glob, a folder of splits, or a Hub id"
READING = ("split", "dialect", "on_error", "config", "data_revision", "questions", "state", "num_proc")


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


class _OneOrMore(argparse.Action):
    """One value as it is, and several as a list."""

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        before = getattr(args, self.dest)
        setattr(
            args, self.dest, value if before is None else [*([before] if isinstance(before, str) else before), value]
        )


def given(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that were given.

    A flag that was left out is not passed on, so each default is stated once, by the function.
    """
    return {name: value for name, value in vars(args).items() if value is not None}


def add_reading(parser: argparse.ArgumentParser, split: str | None = None, skip: bool = True) -> None:
    """Add the flags for reading data. `split` describes the default of `--split`; without it there is no such flag."""
    group = parser.add_argument_group("reading DATA")
    if split:
        group.add_argument("--split", help=f"the split to read, or a slice as in 'train[:100]' (default: {split})")
    group.add_argument(
        "--dialect", choices=DIALECTS, help="read every record in this dialect (default: recognise each)"
    )
    if skip:
        group.add_argument(
            "--on-error", choices=("raise", "skip"), help="stop at a bad record (default), or skip and count it"
        )
    group.add_argument(
        "--questions", metavar="YAML", help="what a table's columns mean, or questions to ask of every record"
    )
    group.add_argument(
        "--state", action=_OneOrMore, metavar="COLUMN", help="the state's column, if YAML does not say; repeatable"
    )
    group.add_argument("--config", help="the config of a Hub data set, or '*' for all of them")
    group.add_argument("--data-revision", metavar="REVISION", help="the branch or commit of a Hub data set")


def add_processor(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("encoding")
    group.add_argument("--tokenizer", help="for --backbone tiny: bytes (default), bpe:SIZE, bpe:SIZE:BASE or a name")
    group.add_argument("--option-layout", choices=layout_names(), help="default: what suits the backbone and the data")
    _add_limits(group)


def _add_limits(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--max-len", type=positive, help="tokens in one sequence (default: 4096)")
    group.add_argument("--max-state", type=positive, help="tokens of a state (default: 3072, or 3/4 of the positions)")
    group.add_argument("--max-option", type=positive, help="tokens of an option (default: 128)")
    group.add_argument("--truncate", choices=("tail", "head", "middle"), help="what a long state loses (default: tail)")
    group.add_argument("--query-prompt", metavar="TEXT", help="for a sentence encoder: what goes before each state")
    group.add_argument("--document-prompt", metavar="TEXT", help="the same, before instructions and options")
    group.add_argument("--on-overflow", choices=("raise", "skip"), help="when a question cannot fit (default: raise)")


def add_model(parser: argparse.ArgumentParser, weights: bool = True) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("loading the model")
    group.add_argument("--revision", help="the model's branch or commit on the Hub")
    group.add_argument("--trust-remote-code", action="store_true", default=None, help="run the backbone's own code")
    if weights:
        group.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="of the backbone's weights")
        group.add_argument("--attn-implementation", metavar="NAME", help="sdpa (default), eager or flex_attention")
    return group


def add_predictor(parser: argparse.ArgumentParser) -> None:
    group = add_model(parser)
    group.description = "MODEL may be several models, as A+B, whose log-probabilities are added."
    group.add_argument("--option-layout", choices=layout_names(), help="for an untrained backbone: how it is asked")
    group.add_argument(
        "--debias", action=argparse.BooleanOptionalAction, help="subtract a new question's scores on neutral states"
    )
    group.add_argument("--device", help="default: cuda or mps if there is one, else cpu")
    group.add_argument("--autocast", choices=("bfloat16", "float16"), help="multiply in 16 bits, which is less exact")
    group.add_argument("--token-budget", type=positive, metavar="N", help="tokens in one forward pass")
    _add_limits(parser.add_argument_group("encoding", "A trained model's own settings take the place of the defaults."))


def add_server(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("asking a server", "Its key is read from TYPESAFE_API_KEY, or OPENAI_API_KEY.")
    group.add_argument("--api", choices=APIS, help="what the server speaks (default: systemone)")
    group.add_argument("--server-model", metavar="NAME", help="the model to ask for (default: the server's own)")
    group.add_argument("--concurrency", type=positive, metavar="N", help="requests at a time (default: 4)")


def add_shards(parser: argparse.ArgumentParser) -> None:
    about = (
        "Give each machine the same folder and --num-shards. Under torchrun or accelerate launch, neither is needed."
    )
    group = parser.add_argument_group("sharing the work", about)
    group.add_argument("--num-shards", type=positive, metavar="N", help="default: 1, or the launcher's processes")
    group.add_argument("--shard-index", type=int, metavar="I", help="from 0 to N-1 (default: all that are missing)")


def add_num_proc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-proc", type=positive, metavar="N", help="processes that read the data side by side")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
