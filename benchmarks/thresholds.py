"""How often each threshold misses its error rate on fresh data, for a calibrated model with 1,000 questions at 5%."""

import numpy as np

from processors.decisions.thresholds import safe_threshold
from processors.evaluation.metrics import Outcomes
from processors.evaluation.scored import Scored

from . import inputs

CONFIDENCES = {
    "Beta(4, 0.5)": lambda rng, count: rng.beta(4, 0.5, count),
    "a noul whose logit is N(0, 3)": lambda rng, count: 1 / (1 + np.exp(-abs(rng.normal(0, 3, count)))),
    "Beta(8, 1)": lambda rng, count: rng.beta(8, 1, count),
    "uniform from 0.5 to 1": lambda rng, count: rng.uniform(0.5, 1, count),
}


def outcomes(confidence, right):
    """Questions with 50 options, so that the first is the top one at any confidence."""
    count, rest = len(confidence), np.repeat((1 - confidence[:, None]) / 49, 49, 1)
    log_probs, gold = np.log(np.column_stack([confidence, rest]) + 1e-300), np.eye(50)[np.where(right, 0, 1)]
    return Outcomes(Scored(log_probs.ravel(), gold.ravel(), np.full(count, 50), np.zeros(count, int), np.arange(count)))


def main():
    rng = np.random.default_rng(0)
    for name, draw in CONFIDENCES.items():
        population = np.sort(draw(rng, 1_000_000))[::-1]
        possible, found = (np.cumsum(1 - population) / np.arange(1, len(population) + 1) <= 0.05).mean(), []
        for _ in range(2000):
            scored = outcomes(confidence := draw(rng, 1000), rng.random(1000) < confidence)
            found.append(
                [
                    scored.summary(0.05)["threshold"] or 2,
                    safe_threshold(scored.confidence, scored.correct, 0.05).threshold or 2,
                ]
            )
        best, safe = np.searchsorted(-population, -np.array(found).T, "right") / len(population)
        misses = {"best_misses": (best > possible).mean(), "safe_misses": (safe > possible).mean()}
        inputs.report(confidence=name, possible=possible, **misses, safe_keeps=safe.mean() / possible)


if __name__ == "__main__":
    main()
