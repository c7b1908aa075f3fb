"""`Policy`: how logits become an answer, and whether that needs review. docs/evaluation.md has the rules."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np

from jev_dataset.records.questions import KINDS, Question
from jev_dataset.records.values import Json, loads

from .. import ragged
from ..encoding.columns import State
from ..encoding.prompts import render
from .states import Familiarity, Traffic

Reason = Literal["empty", "cut", "uncalibrated", "unfamiliar", "unsure"]
_TIE = 1e-5  # levels that read the same differ by rounding, which must not move a score's confidence
POLICY_VERSION = 2
Offsets = dict[str, dict[str, float]]


class _OfObject(TypedDict, total=False):
    field: str


class Evidence(_OfObject):
    """A passage, as `state[start:end]`. In an object, the offsets are into the text of its `field`."""

    text: str
    start: int
    end: int
    weight: float


class Answer(TypedDict, total=False):
    """Which of these an answer has depends on its `type`. docs/records.md lists them."""

    type: str
    noul: float
    choice: str
    score: float
    confidence: float
    legend: dict[str, Json]
    probabilities: dict[str, float]
    needs_review: bool
    review_reason: Reason | None
    evidence: list[Evidence]


class Example(TypedDict):
    """A labelled row that is like the state. One with no `id` has its number, from 1, in its place."""

    id: Json
    state: Json
    labels: dict[str, Json]
    similarity: float


class _Extras(TypedDict, total=False):
    id: Json
    skipped: str
    cut: bool
    familiarity: float
    examples: list[Example]


class Response(_Extras):
    model: str
    answers: dict[str, Answer]
    usage: dict[str, int]


def _legend_entry(text: str | None) -> Json:
    """Return a level as the legend shows it.

    The API's legend holds text, objects and lists; any other level appears as the model read it.
    """
    level = None if text is None else loads(text)
    return level if isinstance(level, str | dict | list) else render(level)


def to_answer(question: Question, probabilities: Sequence[float]) -> Answer:
    """Return the answer to a stored question, unrounded."""
    if question.type == "noul":
        return {"type": "noul", "noul": probabilities[1]}
    count = len(probabilities)
    by_option = dict(zip(question.options, probabilities))
    best = max(range(count), key=probabilities.__getitem__)
    if question.type == "choice":
        confidence = max(0.0, (probabilities[best] * count - 1) / (count - 1)) if count > 1 else 1.0
        return {
            "type": "choice",
            "choice": question.options[best],
            "confidence": confidence,
            "probabilities": by_option,
        }
    mode = next((level for level, share in enumerate(probabilities) if share >= probabilities[best] - _TIE), best)
    spread = sum(share * abs(level - mode) for level, share in enumerate(probabilities))
    widest = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return {
        "type": "score",
        "score": sum(level * share for level, share in enumerate(probabilities)),
        "confidence": max(0.0, 1 - spread / widest) if count > 1 else 1.0,
        "legend": dict(zip(question.options, map(_legend_entry, question.descriptions))),
        "probabilities": by_option,
    }


def best_of(answer: Answer) -> tuple[Json, float]:
    """Return the likeliest answer as a table shows it, and its probability."""
    if "noul" in answer:
        return answer["noul"] > 0.5, max(answer["noul"], 1 - answer["noul"])
    best = max(answer["probabilities"], key=answer["probabilities"].__getitem__)
    return render(answer["legend"][best]) if "legend" in answer else best, answer["probabilities"][best]


def pool_key(kind: str) -> str:
    """Return the key of a pool. Questions that are each asked only once have one threshold for each type."""
    return f"any {kind}"


class Thresholds(TypedDict):
    """The thresholds by name, as results show them. None means that no threshold was safe."""

    error_rate: float
    questions: dict[str, float | None]


@dataclass(frozen=True)
class Measurement:
    """What held-out data showed of one question, on states that were whole or were cut alike.

    Attributes:
        threshold, coverage: The lowest top probability that is safe, and the share of answers that it automated.
        needed: With no threshold, about how many labelled states would give one.
        longest, least_score: Longer and less familiar states were not measured.
        temperature: Set once the model's own has changed, since the threshold holds only under this one.
    """

    name: str
    type: str
    error_rate: float
    threshold: float | None
    coverage: float = 0.0
    needed: int | None = None
    longest: int | None = None
    least_score: float | None = None
    temperature: float | None = None

    def covers(self, state: State) -> bool:
        is_long = self.longest is not None and state.tokens > self.longest
        return not is_long and (self.least_score is None or state.score >= self.least_score)


def is_temperature(value: float) -> bool:
    return isinstance(value, Real) and 0 < value < math.inf


def check_temperatures(temperatures: dict[str, float]) -> None:
    for kind, value in temperatures.items():
        if not is_temperature(value):
            raise ValueError(
                f"the model's temperature for {kind} is {value!r}, and must be a number above 0; calibrate it"
            )


@dataclass(frozen=True, eq=False)
class Policy:
    """
    Attributes:
        error_rate: That of the latest thresholds. With None, every answer needs review.
        measurements: By a question's key, and then by how the states were cut.
        traffic: Its answers to the held-out states.
        offsets: By a question's key, what is added to each option's logit to undo class weights.
        debias: Whether a question that the model has not learnt has its scores on neutral states subtracted.
    """

    temperatures: dict[str, float] = field(default_factory=dict)
    error_rate: float | None = None
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    familiarity: Familiarity | None = None
    traffic: Traffic | None = None
    debias: bool = True
    offsets: Offsets = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        has_parts = self.temperatures or self.measurements or self.familiarity or self.traffic or self.offsets
        return self.debias and not has_parts

    @property
    def thresholds(self) -> Thresholds | None:
        shown = (by_cut.get("") or next(iter(by_cut.values())) for by_cut in self.measurements.values())
        named = {measurement.name: measurement.threshold for measurement in shown}
        return None if self.error_rate is None else {"error_rate": self.error_rate, "questions": named}

    def measured(self, key: str, kind: str) -> dict[str, Measurement]:
        return self.measurements.get(key) or self.measurements.get(pool_key(kind), {})

    def temperature_of(self, kinds: np.ndarray, keys: Sequence[str] | np.ndarray = ()) -> np.ndarray:
        check_temperatures(self.temperatures)
        temperatures = np.array([self.temperatures.get(kind, 1.0) for kind in KINDS])[kinds]
        if any(measurement.temperature for by_cut in self.measurements.values() for measurement in by_cut.values()):
            for at, key in enumerate(keys):
                for measurement in self.measured(key, KINDS[kinds[at]]).values():
                    temperatures[at] = measurement.temperature or temperatures[at]
        return temperatures

    def log_probs(
        self, logits: np.ndarray, counts: np.ndarray, kinds: np.ndarray, keys: Sequence[str] | np.ndarray = ()
    ) -> np.ndarray:
        return ragged.log_softmax(logits / np.repeat(self.temperature_of(kinds, keys), counts), counts)

    def review_reason(self, key: str, kind: str, confidence: float, state: State) -> Reason | None:
        """Return why an answer needs review. It is None only where a measurement vouches for the answer."""
        measurement = self.measured(key, kind).get(state.cut)
        if state.is_empty:
            return "empty"
        if state.cut and (measurement is None or measurement.threshold is None):
            return "cut"
        if measurement is not None and not measurement.covers(state):
            return "unfamiliar"
        if measurement is None or measurement.threshold is None:
            return "uncalibrated"
        return "unsure" if confidence < measurement.threshold else None

    def answer(self, question: Question, key: str, probabilities: Sequence[float], state: State) -> Answer:
        reason = self.review_reason(key, question.type, max(probabilities), state)
        return {**to_answer(question, probabilities), "needs_review": reason is not None, "review_reason": reason}

    def to_json(self) -> str:
        measurements = {
            key: {cut: asdict(measurement) for cut, measurement in by_cut.items()}
            for key, by_cut in self.measurements.items()
        }
        saved = {
            "format_version": POLICY_VERSION,
            "temperatures": self.temperatures,
            "error_rate": self.error_rate,
            "measurements": measurements,
            "familiarity": self.familiarity and self.familiarity.to_json(),
            "traffic": self.traffic and self.traffic.to_json(),
            "debias": self.debias,
            "offsets": self.offsets,
        }
        return json.dumps(saved, indent=1) + "\n"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Policy":
        measurements = {
            key: {cut: Measurement(**fields) for cut, fields in by_cut.items()}
            for key, by_cut in saved["measurements"].items()
        }
        familiarity = saved["familiarity"] and Familiarity.from_json(saved["familiarity"])
        traffic = saved["traffic"] and Traffic.from_json(saved["traffic"])
        corrections = (saved["debias"], msgspec.convert(saved["offsets"], Offsets))
        return cls(dict(saved["temperatures"]), saved["error_rate"], measurements, familiarity, traffic, *corrections)
