"""Trains a general model on the mix, and scores it and its backbone on eight held-out tasks.

It uses the defaults and `derive_nouls=0.5`. The model is saved in OUTPUT, where `benchmarks.unseen` can read it.
"""

from pathlib import Path

import jev_dataset
import processors

from . import harness

HELD_OUT_FILES = ("casino", "clickbait", "fewrel", "poem-sentiment", "query-wellformedness", "snips", "strategyqa")
HELD_OUT_RECORDS = 100  # of each file


def build_corpus(data, size):
    sources = []
    held_out = set()
    for path in sorted((data / "mix").glob("*.jsonl.gz")):
        name = path.name.partition(".")[0]
        sources.append({"data": str(path)})
        if name in HELD_OUT_FILES:
            sources[-1]["max_records"] = HELD_OUT_RECORDS
            held_out.update(record["source"] for record in harness.read(data, "mix", name))
    suites = str(data / "unseen" / "*.jsonl.gz")
    return jev_dataset.mix(sources, size=size, exclude=suites, hold_out=sorted(held_out), derive_nouls=0.5, seed=0)


def general(args):
    record = processors.train(build_corpus(args.data, args.records), args.backbone, args.output).record
    for model in ("untrained", "trained"):
        figures = record["held_out"][model]
        minutes = record["seconds"] / 60 if model == "trained" else 0.0
        yield {"model": model, "accuracy": figures["accuracy"], "nll": figures["nll"], "training_minutes": minutes}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, general, backbone=harness.NLI)
    benchmark.add_argument("output", type=Path, metavar="OUTPUT")
    benchmark.add_argument("--records", type=int, default=3000)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
