"""Scores models on tasks that they have never seen, with 95% intervals and CPU seconds.

Each MODEL is a name, with `:LAYOUT` behind it if it needs one. `A+B` is two as one, and reuses what each has answered.
Each is scored with its bias taken out, and then raw.
"""

from unittest import mock

import numpy as np

import jev_dataset
import processors
from jev_dataset import display
from processors import Predictor

from . import harness

SUITES = ("jabr", "sgd", "legalbench")
MODELS = [harness.ENCODER, f"{harness.LANGUAGE_MODEL}:likelihood", harness.NLI, f"{harness.NLI}+{harness.ENCODER}"]


class Remembering:
    """Takes the place of a scorer's `score`, so that no table is read twice. It adds up the time that they took."""

    def __init__(self, score):
        self.score = score
        self.known = {}
        self.seconds = 0.0

    def __call__(self, table, first_record=0, reverse=False):
        key = repr(table.select(["state", "questions"]).to_pydict())
        if key not in self.known:
            self.known[key] = harness.timed(self.score, table, first_record, reverse)
        logits, seconds = self.known[key]
        self.seconds += seconds
        return logits


class EvenPace(display.Pace):
    """Makes the same batches in every pass, where the clock would choose others and nothing would be remembered."""

    def adjust(self):
        self.size = 8
        return self.size


@mock.patch.object(display, "Pace", EvenPace)
def measure(predictor, clocks, records):
    before = sum(clock.seconds for clock in clocks)
    summary = processors.evaluate(predictor, records, reorder=0).summary
    return {
        "accuracy": summary["accuracy"],
        "interval": summary["intervals"]["accuracy"],
        **{kind: group["accuracy"] for kind, group in summary["by"]["type"].items()},
        "mean_over_tasks": summary["mean_over_sources"]["accuracy"],
        "seconds": sum(clock.seconds for clock in clocks) - before,
    }


def negated(record):
    ((name, question),) = record["questions"].items()
    text = question["instructions"].strip()
    opposite = f"It is not the case that {text[0].lower()}{text[1:]}"
    if text.endswith("?"):
        opposite = f"Is the answer to this question no? {text}"
    return {"state": record["state"], "questions": {name: {"type": "noul", "instructions": opposite}}}


def unflipped(predictor, records):
    """Return the share of nouls whose answer stays the same when they are negated."""
    nouls = [record for record in records if all(asked["type"] == "noul" for asked in record["questions"].values())]
    plain, opposite = (
        np.array([answer["noul"] > 0.5 for response in predictor(asked) for answer in response["answers"].values()])
        for asked in (nouls, list(map(negated, nouls)))
    )
    return np.mean(plain == opposite)


def unseen(args):
    suites = {name: harness.read(args.data, "unseen", name) for name in args.suites}
    for name, records in suites.items():
        chance = (1 / jev_dataset.to_pandas(records)["options"].map(len)).mean()
        yield {"model": "chance", "suite": name, "accuracy": chance}
    loaded = {}
    for model in args.models:
        for name in set(model.split("+")) - loaded.keys():
            place, _, layout = name.partition(":")
            loaded[name] = Predictor.from_pretrained(place, option_layout=layout or None)
            loaded[name].scorer.score = Remembering(loaded[name].scorer.score)
        members = [loaded[name] for name in model.split("+")]
        clocks = [member.scorer.score for member in members]
        for debias in (True, False):
            fresh = [Predictor(member.scorer) for member in members]  # so that the neutral states count in the time
            predictor = Predictor.from_pretrained(fresh if len(fresh) > 1 else fresh[0], debias=debias)
            for suite, records in suites.items():
                yield {"model": model, "debias": debias, "suite": suite, **measure(predictor, clocks, records)}
            if debias and "jabr" in suites:
                yield {"model": model, "suite": "jabr", "unflipped": unflipped(predictor, suites["jabr"])}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, unseen)
    benchmark.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    benchmark.add_subset("--suites", SUITES)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
