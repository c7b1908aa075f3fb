"""Scores a language model on MCTest, whose records bring their own questions.

`accuracy` uses the defaults of `train`, apart from what a row names. Its minutes include calibrating and scoring.
`lm-eval` times the likelihood layout beside that package on ten stories, with the same prompt.
"""

from unittest import mock

import numpy as np

import processors
from processors.methods.likelihood.plan import LanguagePlan

from . import harness

# Each row has a number of training stories, and its settings.
ROWS = {
    "likelihood-0": (0, {"option_layout": "likelihood"}),
    "letters-0": (0, {"option_layout": "letters"}),
    "pointer-100": (100, {"option_layout": "sequential", "lora_rank": 16, "num_train_epochs": 1}),
    "likelihood-100": (100, {}),
    "likelihood-300": (300, {}),
}


def evaluate(backbone, splits, stories, settings):
    if not stories:
        return processors.evaluate(backbone, splits["test"], reorder=0, **settings)
    # The untrained model has a row of its own, so `train` need not score it.
    with harness.scratch() as folder, mock.patch.object(LanguagePlan, "shows_untrained", False):
        chosen = {**splits, "train": splits["train"][:stories]}
        return processors.train(chosen, backbone, folder / "model", **settings).evaluation


def accuracy(args):
    splits = {split: harness.read(args.data, "mctest", split) for split in harness.SPLITS}
    for row in args.rows:
        evaluation, seconds = harness.timed(evaluate, args.backbone, splits, *ROWS[row])
        figures = evaluation.summary["by"]["type"]["choice"]
        yield {
            "row": row,
            "questions": figures["questions"],
            "accuracy": figures["accuracy"],
            "interval": figures["intervals"]["accuracy"],
            "minutes": seconds / 60,
        }


def lm_eval(args):
    if not harness.has_peer("lm_eval"):
        return
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    ours = processors.Predictor.from_pretrained(args.backbone, option_layout="likelihood", debias=False)
    theirs = HFLM(args.backbone, device="cpu", dtype="float32", batch_size=4)
    seconds = np.zeros(2)
    differences = []
    for record in harness.read(args.data, "mctest", "validation")[:10]:
        pairs = [
            (f"{record['state']}\n\nQuestion: {question['instructions']}\nAnswer:", f" {option}")
            for question in record["questions"].values()
            for criteria in [question["criteria"]]
            for option in (criteria.values() if isinstance(criteria, dict) else criteria)
        ]
        response, our_seconds = harness.timed(ours, record)
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        sums, their_seconds = harness.timed(theirs.loglikelihood, requests, True)
        seconds += (our_seconds, their_seconds)
        logits = [total / len(theirs.tok_encode(pair[1])) ** 0.5 for (total, _), pair in zip(sums, pairs)]
        odds = np.exp(logits).reshape(-1, 4)
        given = [list(answer["probabilities"].values()) for answer in response["answers"].values()]
        differences.append(np.abs(odds / odds.sum(1, keepdims=True) - given).max())
    yield {"times_as_fast": seconds[1] / seconds[0], "largest_difference": max(differences)}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, accuracy, lm_eval, backbone=harness.LANGUAGE_MODEL)
    benchmark.add_subset("--rows", ROWS)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
