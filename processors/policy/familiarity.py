"""How like the training data a state is: the cosine between its vector and the nearest centroid of training states."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import arrays

DEFAULT_RATE = 0.05
MOST_STATES = 8000
_STATES_A_CENTROID = 12
_FEWEST_CENTROIDS = 128
_ROUNDS = 8
_SMALLEST = 3  # so that no centroid is the vector of one text
_STEP = 1e-6  # the least between two quantiles
_QUANTILES = 101
_HELD_OUT = 5  # with no other reference, one training state in so many stands in


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)).astype(np.float32)


def _cluster(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cluster vectors by spherical k-means from a k-means++ start.

    It returns the centroids, and how many vectors each has.
    """
    count = max(1, len(vectors) // _STATES_A_CENTROID, min(_FEWEST_CENTROIDS, len(vectors) // (_SMALLEST + 1)))
    rng = np.random.default_rng(0)
    distance = np.ones(len(vectors))
    chosen = []
    for _ in range(count):
        chosen.append(rng.choice(len(vectors), p=distance / distance.sum()))
        distance = np.minimum(distance, (1 - vectors @ vectors[chosen[-1]]).clip(1e-9))
    centroids = vectors[chosen]
    for _ in range(_ROUNDS):
        nearest = (vectors @ centroids.T).argmax(1)
        order = np.argsort(nearest, kind="stable")
        sizes = np.unique(nearest, return_counts=True)[1]
        kept = sizes >= min(_SMALLEST, sizes.max())
        centroids = unit(np.add.reduceat(vectors[order], sizes.cumsum() - sizes))[kept]
        counts = sizes[kept]
    return centroids.astype(np.float16).astype(np.float32), counts


@dataclass(frozen=True, eq=False)
class Familiarity:
    """
    Attributes:
        counts, spread: The training states of each centroid, and the sine of their typical angle to it.
        quantiles: Of the scores of held-out states, rising strictly.
        rate: The share of ordinary states that may be sent to review as unfamiliar.
    """

    centroids: np.ndarray
    counts: np.ndarray
    spread: float
    quantiles: np.ndarray
    rate: float = DEFAULT_RATE

    @classmethod
    def fit(cls, vectors: np.ndarray) -> "Familiarity | None":
        """Fit the centroids from the unit vectors of training states.

        None if there are too few to hide each in a centroid.
        """
        vectors = _distinct(vectors)[:MOST_STATES]
        if len(vectors) < _SMALLEST:
            return None
        centroids, counts = _cluster(vectors)
        spread = float(np.sqrt(max(0, 1 - np.square((vectors @ centroids.T).max(1)).mean())))
        held = np.arange(len(vectors)) % _HELD_OUT == 0
        scores = (vectors[held] @ _cluster(vectors[~held])[0].T).max(1)
        return cls(centroids, counts, spread, scores).beside(scores)

    def beside(self, scores: np.ndarray) -> "Familiarity":
        """Return the same with these scores of held-out states as the reference."""
        steps = _STEP * np.arange(_QUANTILES)
        quantiles = np.maximum.accumulate(np.quantile(scores, np.linspace(0, 1, _QUANTILES)) - steps) + steps
        return replace(self, quantiles=quantiles.astype(np.float32))

    def extended(self, vectors: np.ndarray) -> "Familiarity":
        """Return the same with centroids for more training states of the same encoder."""
        if (new := Familiarity.fit(vectors)) is None:
            return self
        return replace(
            self, centroids=np.concatenate([self.centroids, new.centroids]), counts=np.append(self.counts, new.counts)
        )

    def scores(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors @ self.centroids.T).max(1)

    def share(self, score: float) -> float:
        """Return the share of held-out states that were less familiar."""
        return float(np.interp(score, self.quantiles, np.linspace(0, 1, len(self.quantiles))))

    def sample(self, count: int) -> np.ndarray:
        """Return vectors that are spread as those of the training states were."""
        rng = np.random.default_rng(0)
        centres = self.centroids[rng.choice(len(self.counts), count, p=self.counts / self.counts.sum())]
        return unit(np.sqrt(1 - self.spread**2) * centres + self.spread * unit(rng.normal(size=centres.shape)))

    def to_json(self) -> dict[str, Any]:
        stored = {"centroids": "<f2", "counts": "<i4", "quantiles": "<f4"}
        return vars(self) | {name: arrays.to_json(getattr(self, name), dtype) for name, dtype in stored.items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Familiarity":
        centroids, counts, quantiles = (arrays.from_json(saved[name]) for name in ("centroids", "counts", "quantiles"))
        return cls(centroids.astype(np.float32), counts, float(saved["spread"]), quantiles, float(saved["rate"]))


def _distinct(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors without the copies of a text, whose vectors differ only by rounding; and in a fixed random
    order.
    """
    rng = np.random.default_rng(0)
    first = np.unique((vectors @ rng.normal(size=(vectors.shape[1], 4))).round(3), axis=0, return_index=True)[1]
    return vectors[rng.permutation(np.sort(first))]


def out_of_fold_scores(vectors: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return each state's score against centroids of the other folds."""
    scores = np.ones(len(vectors))
    for held in (folds == fold for fold in np.unique(folds)):
        if not held.all():
            scores[held] = (vectors[held] @ _cluster(_distinct(vectors[~held]))[0].T).max(1)
    return scores
