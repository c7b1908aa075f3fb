"""How often the safe threshold misses a rate of 5% on fresh data, for a calibrated model with 1,000 questions."""

import numpy as np

from processors.artifacts.thresholds import safe_threshold

from . import inputs

CONFIDENCES = {
    "Beta(4, 0.5)": lambda rng, count: rng.beta(4, 0.5, count),
    "a noul whose logit is N(0, 3)": lambda rng, count: 1 / (1 + np.exp(-abs(rng.normal(0, 3, count)))),
    "Beta(8, 1)": lambda rng, count: rng.beta(8, 1, count),
    "uniform from 0.5 to 1": lambda rng, count: rng.uniform(0.5, 1, count),
}


def main():
    rng = np.random.default_rng(0)
    for name, draw in CONFIDENCES.items():
        population = np.sort(draw(rng, 1_000_000))[::-1]
        possible, thresholds = (np.cumsum(1 - population) / np.arange(1, len(population) + 1) <= 0.05).mean(), []
        for _ in range(2000):
            confidence = draw(rng, 1000)
            thresholds.append(safe_threshold(confidence, rng.random(1000) < confidence, 0.05).threshold or 2)
        safe = np.searchsorted(-population, -np.array(thresholds), "right") / len(population)
        inputs.report(
            confidence=name, possible=possible, safe_misses=(safe > possible).mean(), safe_keeps=safe.mean() / possible
        )


if __name__ == "__main__":
    main()
