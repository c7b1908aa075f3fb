"""What a model remembers of states, without their text: hashes, centroids, and counts of its answers.

Arrays are stored inside JSON files, so a model's folder holds no pickle, and no tensor file but its weights.
"""

import base64
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

DEFAULT_RATE = 0.05
MOST_STATES = 8000
_STATES_A_CENTROID = 12
_FEWEST_CENTROIDS = 128
_ROUNDS = 8
_SMALLEST = 3  # so that no centroid is the vector of one text
_STEP = 1e-6  # the least between two quantiles
_QUANTILES = 101
_HELD_OUT = 5  # with no other reference, one training state in so many stands in
_SAMPLE = 2000
UNKNOWN = -1  # the digest of a state that was encoded before sequences had one
TRAINED_ON_VERSION = 1


def to_json(values: np.ndarray, dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": values.shape, "base64": base64.b64encode(values.astype(dtype).tobytes()).decode()}


def from_json(saved: dict[str, Any]) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(saved["base64"]), saved["dtype"]).reshape(saved["shape"]).copy()
    except ValueError as error:
        raise TypeError(error) from None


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
        return vars(self) | {name: to_json(getattr(self, name), dtype) for name, dtype in stored.items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Familiarity":
        centroids, counts, quantiles = (from_json(saved[name]) for name in ("centroids", "counts", "quantiles"))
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


def _thinned(values: np.ndarray) -> dict[str, Any]:
    return to_json(np.random.default_rng(0).permutation(values)[:_SAMPLE], "<f4")


@dataclass
class AnswerCounts:
    """One question's: each one's top probability, how often each option was given, and how many needed review.

    `less_familiar` counts the options again, for the less familiar half of the states.
    """

    name: str
    confidence: np.ndarray
    options: Counter[str]
    reviewed: int
    less_familiar: Counter[str]

    def renamed(self, names: Mapping[str, str]) -> "AnswerCounts":
        """Return the answers under new names. Merged options get the sum of their counts."""

        def recounted(counts: Counter[str]) -> Counter[str]:
            return Counter(names.get(option, option) for option in counts.elements())

        return replace(self, options=recounted(self.options), less_familiar=recounted(self.less_familiar))


class Volume(NamedTuple):
    """How many records there were, how many had an empty state, and how many had the commonest text."""

    records: int = 0
    empty: int = 0
    commonest: int = 0


@dataclass
class Traffic:
    """`scores` are the familiarity scores of distinct states, and `questions` are by key."""

    scores: np.ndarray
    questions: dict[str, AnswerCounts] = field(default_factory=dict)
    volume: Volume = Volume()

    def to_json(self) -> dict[str, Any]:
        questions = {
            key: vars(answers) | {"confidence": _thinned(answers.confidence)} for key, answers in self.questions.items()
        }
        return {"scores": _thinned(self.scores), "questions": questions, "volume": self.volume._asdict()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Traffic":
        questions = {}
        for key, answers in saved["questions"].items():
            confidence = from_json(answers["confidence"])
            half = Counter(answers["less_familiar"])
            questions[key] = AnswerCounts(
                answers["name"], confidence, Counter(answers["options"]), answers["reviewed"], half
            )
        return cls(from_json(saved["scores"]), questions, Volume(**saved["volume"]))


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The sorted `copy_digest`s of a model's training states. Unless it `is_whole`, the model has seen others too.

    Anyone who has the hashes can confirm a guessed text, so they are never pushed or exported.
    """

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    is_whole: bool = True

    def __len__(self) -> int:
        return len(self.digests)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(np.union1d(self.digests, other.digests), self.is_whole and other.is_whole)

    @classmethod
    def of(cls, digests: np.ndarray) -> "TrainedOn":
        distinct = np.unique(digests).astype(np.int64)
        return cls(distinct[distinct > 0], UNKNOWN not in distinct[:1])

    def holds(self, digests: np.ndarray) -> np.ndarray:
        """Tell for each digest whether the model was trained on its state."""
        return np.isin(digests, self.digests)

    def to_json(self) -> str:
        saved = {
            "format_version": TRAINED_ON_VERSION,
            "is_whole": self.is_whole,
            "digests": to_json(self.digests, "<i8"),
        }
        return json.dumps(saved) + "\n"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "TrainedOn":
        return cls(from_json(saved["digests"]), bool(saved["is_whole"]))
