"""Trains a general model on the mix with the defaults, and scores it and its backbone on eight held-out tasks.

Each recipe saves its model under OUTPUT, where `benchmarks.unseen` can read it.
"""

import time
from pathlib import Path

from . import inputs
from .unseen import NLI

RECIPES = ("plain", "balance", "nouls", "wordings", "teacher")
HELD_OUT_FILES = ("casino", "clickbait", "fewrel", "poem-sentiment", "query-wellformedness", "snips", "strategyqa")
HELD_OUT_RECORDS = 100  # of each file
WORDINGS = ["{instructions}", "Decide from the text. {instructions}", "{instructions} Choose the best answer."]


def build_corpus(data, recipe, size, seed):
    import jev_dataset

    sources = []
    held_out = set()
    for path in sorted((data / "mix").glob("*.jsonl.gz")):
        file_name = path.name.partition(".")[0]
        records = inputs.read(data, "mix", file_name)
        source = {"data": str(path)}
        if file_name in HELD_OUT_FILES:
            source["max_records"] = HELD_OUT_RECORDS
            held_out.update(record["source"] for record in records)
        elif recipe == "wordings":
            source["wordings"] = {name: WORDINGS for record in records for name in record["questions"]}
        sources.append(source)
    return jev_dataset.mix(
        sources,
        size=size,
        exclude=str(data / "unseen" / "*.jsonl.gz"),
        hold_out=sorted(held_out),
        balance="sqrt" if recipe == "balance" else None,
        derive_nouls=0.5 if recipe == "nouls" else None,
        seed=seed,
    )


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--backbone", default=NLI)
    parser.add_argument("--records", type=int, default=8000)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["plain"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    inputs.one_core()
    import processors

    for recipe in args.recipes:
        began = time.process_time()
        corpus = build_corpus(args.data, recipe, args.records, args.seed)
        if recipe == "teacher":
            corpus["train"] = processors.label(NLI, corpus["train"], debias=False)  # neutral states are slow here
        teacher_mix = 0.5 if recipe == "teacher" else None
        run = processors.train(corpus, backbone=args.backbone, output_dir=args.output / recipe, teacher_mix=teacher_mix)
        inputs.report(
            recipe=recipe,
            untrained=run.record["held_out"]["untrained"]["accuracy"],
            trained=run.record["held_out"]["trained"]["accuracy"],
            trained_nll=run.record["held_out"]["trained"]["nll"],
            minutes=(time.process_time() - began) / 60,
        )


if __name__ == "__main__":
    main()
