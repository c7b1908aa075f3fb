"""Accuracy on tasks that the model has never seen, with 95% intervals and seconds on one core.

Each MODEL is a name, with `:LAYOUT` behind it if it needs one. `A+B` is two as one, and reuses what each has answered.
"""

import time
import warnings

import numpy as np

from . import inputs

SUITES = ("jabr", "sgd", "legalbench")
NLI = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
MODELS = [inputs.ENCODER, "HuggingFaceTB/SmolLM2-135M-Instruct:likelihood", NLI, f"{NLI}+{inputs.ENCODER}"]
# On jabr, from its results/benchmark.md, recomputed for the 47 tasks that are used here.
PUBLISHED = {"Laya": 0.582, "GLiNER2": 0.693, "Von 1.2": 0.727, "GLiNER2.5-Decide": 0.745, "Jev 1.13": 0.969}


def negated(record):
    ((name, question),) = record["questions"].items()
    text = question["instructions"].strip()
    opposite = f"It is not the case that {text[0].lower()}{text[1:]}"
    if text.endswith("?"):
        opposite = f"Is the answer to this question no? {text}"
    return {"state": record["state"], "questions": {name: {"type": "noul", "instructions": opposite}}}


class Remembering:
    """Takes the place of a scorer's `score`, so that no table is read twice. It adds up the time that they took."""

    def __init__(self, score):
        self.score = score
        self.known = {}
        self.seconds = 0.0

    def __call__(self, table, first_record=0, reverse=False):
        key = repr(table.select(["state", "questions"]).to_pydict())
        if key not in self.known:
            began = time.process_time()
            self.known[key] = self.score(table, first_record, reverse), time.process_time() - began
        logits, seconds = self.known[key]
        self.seconds += seconds
        return logits


def measure(name, predictor, clocks, suites):
    import processors

    for suite, records in suites.items():
        before = sum(clock.seconds for clock in clocks)
        summary = processors.evaluate(predictor, records, reorder=0).summary
        inputs.report(
            model=name,
            suite=suite,
            accuracy=summary["accuracy"],
            interval=np.round(summary["intervals"]["accuracy"], 3).tolist(),
            **{kind: group["accuracy"] for kind, group in summary["by"]["type"].items()},
            mean_over_tasks=summary["mean_over_sources"]["accuracy"],
            seconds=sum(clock.seconds for clock in clocks) - before,
        )


def unflipped(predictor, records):
    """Return the share of nouls whose answer stays the same when they are negated."""
    nouls = [record for record in records if all(asked["type"] == "noul" for asked in record["questions"].values())]
    plain, opposite = (
        np.array([answer["noul"] > 0.5 for response in predictor(asked) for answer in response["answers"].values()])
        for asked in (nouls, list(map(negated, nouls)))
    )
    return float(np.mean(plain == opposite))


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    import jev_dataset
    from processors import Predictor

    suites = {name: inputs.read(args.data, "unseen", name) for name in SUITES}
    for name, records in suites.items():
        chance = float((1 / jev_dataset.to_pandas(records)["options"].map(len)).mean())
        inputs.report(model="chance", suite=name, accuracy=chance)
    for name, accuracy in PUBLISHED.items():
        inputs.report(model=f"{name}, as published", suite="jabr", accuracy=accuracy)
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
            measure(model if debias else f"{model}, raw", predictor, clocks, suites)
            if debias:
                inputs.report(model=model, suite="jabr", unflipped=unflipped(predictor, suites["jabr"]))


if __name__ == "__main__":
    main()
