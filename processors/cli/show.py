"""Print a record as the model sees it: tokens by segment, their positions, and the mask."""

import argparse
import itertools
from typing import Any

from . import flags

_COLOURS = {"state": "cyan", "instructions": "yellow", "option": "green", "decide": "magenta"}
_PICTURE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--index", type=int, default=0, metavar="N", help="which record, counting from 0")
    parser.add_argument(
        "--backbone",
        default="tiny",
        metavar="NAME",
        help="a backbone or a trained model (default: tiny, which reads bytes)",
    )
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "train")


def _describe(row: dict[str, Any], names: list[str], processor: Any) -> dict[str, Any]:
    import numpy as np

    from ..attention.rule import Structure, sees
    from ..batching.layout import find_spans, structure
    from ..markers import MARKER_NAMES

    ids, marks = np.array(row["input_ids"]), dict(zip(processor.markers, MARKER_NAMES))
    spans = find_spans(ids, processor.markers, processor.bos_token_id is not None)
    arrays = structure(len(ids), spans, np.array(row["question_types"]), processor.option_layout == "isolated")
    index, segments = np.arange(len(ids)), []
    openers = {0: "state", **dict.fromkeys(spans.questions.tolist(), "instructions")}
    openers |= dict.fromkeys(spans.options.tolist(), "option") | dict.fromkeys(spans.decides.tolist(), "decide")
    for start, stop in itertools.pairwise([*sorted(openers), len(ids)]):
        runs = itertools.groupby(ids[start:stop].tolist(), marks.get)
        text = " ".join(mark or processor.tokenizer.decode(list(run)) for mark, run in runs)
        question = names[row["question_ids"][np.searchsorted(spans.decides, start)]] if start else None
        segments.append({"segment": openers[start], "question": question, "start": start, "stop": stop, "text": text})
    seen = Structure(
        arrays["part_start"] if processor.two_way else index,
        arrays["last_viewer"],
        arrays["decide_index"],
        arrays["position_ids"],
    )
    sampled = np.unique(np.linspace(0, len(ids) - 1, _PICTURE).round().astype(int))
    return {
        "input_ids": ids.tolist(),
        "tokens": [marks.get(token) or processor.tokenizer.convert_ids_to_tokens(token) for token in ids.tolist()],
        **{name: values.tolist() for name, values in arrays.items()},
        "segments": segments,
        "mask_tokens": sampled.tolist(),
        "mask": [
            "".join(".#"[allowed] for allowed in line)
            for line in sees(sampled[:, None], None, seen.at(sampled)).tolist()
        ],
    }


def _print(row: dict[str, Any]) -> None:
    from rich.text import Text

    from .terminal import console, say

    colours, positions = [], row["position_ids"]
    for part in row["segments"]:
        colours += [_COLOURS[part["segment"]]] * (part["stop"] - part["start"])
        if part["segment"] == "instructions":
            say(f"question {part['question']}", "bold")
        place = f"{positions[part['start']]}-{positions[part['stop'] - 1]}"
        say(f"{place:>11}  {part['text'].replace(chr(10), chr(10) + ' ' * 13)}", _COLOURS[part["segment"]])
    say(f"\nThe mask at {len(row['mask'])} of {len(positions):,} tokens: each line shows what a token sees.", "bold")
    for upper, lower in itertools.zip_longest(row["mask"][::2], row["mask"][1::2], fillvalue="." * _PICTURE):
        blocks = ("·▄▀█"[2 * (top == "#") + (bottom == "#")] for top, bottom in zip(upper, lower))
        console().print(Text.assemble(*((block, colours[token]) for block, token in zip(blocks, row["mask_tokens"]))))


def run(args: argparse.Namespace) -> None:
    from jev_dataset import JevError
    from jev_dataset.schema import to_table

    from ..encoding.stats import TokenStats
    from .inputs import one_split, processor_for
    from .terminal import print_json, say

    entries = one_split(args, "train")
    entry = next(itertools.islice(entries, args.index, None), None) if args.index >= 0 else None
    if entry is None:
        raise JevError("no such record", f"--index {args.index} is outside the data; it counts from 0", args.data)
    processor = processor_for(args)
    encoded = processor.encode_batch(to_table([entry.record]), [args.index])
    rows = [
        _describe(row, [question.name for question in entry.record.questions], processor) for row in encoded.to_pylist()
    ]
    if args.json:
        print_json(
            {
                "file": entry.file,
                "line": entry.line,
                "record": entry.record.canonical(),
                "rows": rows,
                "token_stats": vars(TokenStats.of(encoded)),
            }
        )
        return
    for number, row in enumerate(rows, 1):
        say(f"{entry.file}, line {entry.line}: row {number} of {len(rows)}, with positions on the left", "bold")
        _print(row)
    if losses := TokenStats.of(encoded).losses():
        say(losses, "yellow")
