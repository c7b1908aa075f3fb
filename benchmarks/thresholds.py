"""Counts how often a safe threshold misses its error rate of 5% on fresh data.

`simulated` draws 1,000 answers of a calibrated model, and needs no data. `small-tables` runs the whole of `train` on
rows of ten Banking77 intents, and scores on those intents' other rows. It runs only with `--data`.
"""

import contextlib
import random
from pathlib import Path

import numpy as np
import pandas as pd

import processors
from processors.artifacts.thresholds import safe_threshold

from . import harness

RATE = 0.05
ANSWERS = 1000
CONFIDENCES = {
    "Beta(4, 0.5)": lambda rng, count: rng.beta(4, 0.5, count),
    "a noul whose logit is N(0, 3)": lambda rng, count: 1 / (1 + np.exp(-abs(rng.normal(0, 3, count)))),
    "Beta(8, 1)": lambda rng, count: rng.beta(8, 1, count),
    "uniform from 0.5 to 1": lambda rng, count: rng.uniform(0.5, 1, count),
}


def simulated(args):
    rng = np.random.default_rng(0)
    for name, draw in CONFIDENCES.items():
        population = np.sort(draw(rng, 1_000_000))[::-1]
        possible = (np.cumsum(1 - population) / np.arange(1, len(population) + 1) <= RATE).mean()
        thresholds = []
        for _ in range(args.draws or 2000):
            confidence = draw(rng, ANSWERS)
            thresholds.append(safe_threshold(confidence, rng.random(ANSWERS) < confidence, RATE).threshold or np.inf)
        coverage = np.searchsorted(-population, -np.array(thresholds), "right") / len(population)
        yield {"confidence": name, "misses": (coverage > possible).mean(), "keeps": coverage.mean() / possible}


def draw_outcome(args, every, draw):
    """Return one draw's coverage and error. Twenty frozen draws share their intents, to reuse vectors."""
    intents = sorted(set(every.intent))
    intents = random.Random(draw if args.epochs else draw // 20).sample(intents, min(10, len(intents)))
    rows = every[every.intent.isin(intents)].sample(frac=1, random_state=draw)
    settings = {
        "questions": harness.INTENT_QUESTION,
        "freeze_backbone": not args.epochs,
        "num_train_epochs": args.epochs,
    }
    with harness.scratch() as folder:
        predict = processors.train(rows[: args.rows], args.backbone, folder / "model", **settings).predictor
        deployed = processors.evaluate(predict, rows[args.rows :], resamples=0, reorder=0).summary["deployed"]
    return deployed["coverage"], deployed["error"] or 0


def small_tables(args):
    if not args.data:
        return
    every = pd.concat([harness.read_table(args.data, "banking77", split) for split in harness.SPLITS])
    with contextlib.nullcontext() if args.epochs else harness.cached_vectors():
        coverage, error = np.transpose([draw_outcome(args, every, draw) for draw in range(args.draws or 200)])
    yield {
        "draws": len(coverage),
        "automated": coverage.mean(),
        "error": coverage @ error / coverage.sum() if coverage.any() else None,
        "draws_that_miss": int((error > RATE).sum()),
        "draws_that_automate_nothing": int((coverage == 0).sum()),
    }


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, simulated, small_tables, backbone=harness.ENCODER, needs_data=False)
    benchmark.add_argument("--data", type=Path, help="a folder that holds the data sets, by name")
    benchmark.add_argument("--draws", type=int, help="default: 2,000 simulated ones, and 200 tables")
    benchmark.add_argument("--rows", type=int, default=400, help="of a table")
    benchmark.add_argument("--epochs", type=int, help="fine-tune for so many (default: the backbone stays frozen)")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
