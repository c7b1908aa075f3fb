"""`drift`: whether unlabelled traffic has changed from what a model was calibrated on."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

import numpy as np
from datasets import Dataset
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.stats import hypergeom, ks_2samp
from typing_extensions import Unpack

from jev_dataset.display import Block, Grid, Line, Result, paragraph
from jev_dataset.errors import JevError, checks_keywords, show
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.reader import Data, rereadable
from jev_dataset.records.record import copy_digest
from jev_dataset.records.values import Json

from ..artifacts.policy import Policy
from ..artifacts.states import AnswerCounts, Traffic, Volume
from ..inference.predict import paths_of
from ..options import AnsweringOptions, ModelArguments
from ..predictor import Model, Predictor
from ..scorers.base import Logits
from .fitting import traffic_of
from .report import row_about, shortened, template
from .scoring import answers_to, least_of, logits_of, unlabelled_reader

_LEVEL = 0.05 / 6  # for each of the six kinds of check, so that false alarms stay under 5% in all
_CLUSTERED = 2000
_SMALLEST_GROUP = 3
_GROUPS = 10
_EXAMPLES = 3
_SHOWN = 12
_CHARACTERS = 200
_BINS = np.linspace(0, 1, 11)


@dataclass
class Check:
    """One test. `p` is already multiplied by the number of tests of its kind."""

    kind: str
    subject: str
    before: float
    now: float
    p: float
    drifted: bool = False


class GroupMember(TypedDict):
    id: Json
    text: str


class UnfamiliarGroup(TypedDict):
    size: int
    examples: list[GroupMember]


def _line(example: GroupMember) -> str:
    text = " ".join(example["text"].split())
    return f"{example['id']}: {shortened(text, _CHARACTERS)}"


@dataclass(repr=False)
class Drift(Result):
    """`checks` has the most significant first. `groups` are of similar unfamiliar texts, largest first."""

    states: int
    held_out: int
    checks: list[Check]
    groups: list[UnfamiliarGroup]
    _plots: list[tuple[str, list[str], list[float], list[float]]] = field(default_factory=list)

    @property
    def drifted(self) -> bool:
        return any(check.drifted for check in self.checks)

    @property
    def ok(self) -> bool:
        """Tell whether the traffic is as it was. The command's exit status is 1 unless this holds."""
        return not self.drifted

    def to_dict(self) -> dict[str, Any]:
        sizes = {"states": self.states, "held_out": self.held_out}
        return {"drifted": self.drifted, **sizes, "checks": list(map(asdict, self.checks)), "groups": self.groups}

    def _verdict(self) -> str:
        sizes = f"{self.states:,} distinct texts against {self.held_out:,} that were held out"
        if not self.drifted:
            return f"No drift was found in {sizes}."
        kinds = ", ".join(dict.fromkeys(check.kind for check in self.checks if check.drifted))
        return f"The traffic has drifted, in {kinds}: {sizes}. The thresholds' guarantee may no longer hold."

    def _tables(self) -> Iterator[Grid]:
        firsts = {check.kind: check for check in reversed(self.checks)}
        shown = [check for check in self.checks if check.drifted or firsts[check.kind] is check][:_SHOWN]
        rows = [
            (check.kind, check.subject, check.before, check.now, f"{check.p:.2g}", "yes" * check.drifted)
            for check in shown
        ]
        yield Grid("The most significant checks", ["check", "of", "held out", "now", "p", "drifted"], rows)
        if self.groups:
            listed = [(group["size"], "\n".join(map(_line, group["examples"]))) for group in self.groups]
            yield Grid("Groups of unfamiliar texts, which may be classes to add", ["texts", "examples"], listed)

    def _blocks(self) -> Iterator[Block]:
        yield paragraph(self._verdict(), "bold")
        yield Line("")
        yield from self._tables()

    def to_html(self, whole_page: bool = True) -> str:
        page = {"title": "Drift", "verdict": self._verdict(), "tables": list(self._tables()), "plots": self._plots}
        return template("drift.html.jinja").render(whole_page=whole_page, **page)

    def _repr_html_(self) -> str:
        return self.to_html(whole_page=False)


def _more_often(before: int, of_before: int, now: int, of_now: int) -> float:
    """Return the p-value of fisher's exact test, on one side."""
    return float(hypergeom.sf(now - 1, of_before + of_now, before + now, of_now))


def _lower(before: np.ndarray, now: np.ndarray) -> float:
    """Return the p-value of the Kolmogorov–Smirnov test, on one side.

    Values within rounding of each other count as equal.
    """
    return float(ks_2samp(now.round(4), before.astype(np.float64).round(4), "greater", "asymp").pvalue)


def _of_question(before: AnswerCounts, now: AnswerCounts, has_thresholds: bool) -> Iterator[Check]:
    name = show(now.name)
    old = before.options.total()
    new = now.options.total()
    means = float(before.confidence.mean()), float(now.confidence.mean())
    yield Check("confidence", name, *means, _lower(before.confidence, now.confidence))
    if has_thresholds:
        shares = before.reviewed / old, now.reviewed / new
        yield Check("share reviewed", name, *shares, _more_often(before.reviewed, old, now.reviewed, new))
    for option in before.options | now.options:
        had = before.options[option]
        has = now.options[option]
        p = 2 * min(_more_often(had, old, has, new), _more_often(has, new, had, old))
        yield Check("mix of answers", f"{name}: {show(option)}", had / old, has / new, p)
    # A new class gathers under the option nearest to it, where the familiar texts of that option would dilute it.
    if (old := before.less_familiar.total()) and (new := now.less_familiar.total()):
        for option in before.less_familiar | now.less_familiar:
            had = before.less_familiar[option]
            has = now.less_familiar[option]
            p = _more_often(had, old, has, new)
            yield Check("mix of less familiar texts", f"{name}: {show(option)}", had / old, has / new, p)


def _floods(before: Volume, now: Volume) -> Iterator[Check]:
    """Yield the checks for floods of one text and of empty states.

    Some text is always the commonest, so its first copy does not count against it.
    """
    for subject, had, has, allowed in [
        ("empty states", before.empty, now.empty, 0),
        ("the commonest text", before.commonest, now.commonest, 1),
    ]:
        p = _more_often(had, before.records, max(0, has - allowed), now.records)
        yield Check("floods", subject, had / before.records, has / now.records, p)


def _checks(policy: Policy, before: Traffic, now: Traffic) -> list[Check]:
    """Run every check. Only a fall in familiarity or confidence counts, and only a rise in the share reviewed."""
    checks = list(_floods(before.volume, now.volume)) if before.volume.records else []
    if policy.familiarity and len(before.scores) and len(now.scores):
        then, today = (float(np.mean(list(map(policy.familiarity.share, traffic.scores)))) for traffic in (before, now))
        checks.append(Check("familiarity", "its mean", then, today, _lower(before.scores, now.scores)))
        had, has = (int((traffic.scores < least_of(policy)).sum()) for traffic in (before, now))
        old = len(before.scores)
        new = len(now.scores)
        checks.append(
            Check("familiarity", "the share unfamiliar", had / old, has / new, _more_often(had, old, has, new))
        )
    for key in now.questions.keys() & before.questions.keys():
        checks += _of_question(before.questions[key], now.questions[key], policy.error_rate is not None)
    kinds = [check.kind for check in checks]
    for check in checks:
        check.p = min(1.0, check.p * kinds.count(check.kind))
        check.drifted = check.p < _LEVEL
    return sorted(checks, key=lambda check: (check.p, -abs(check.now - check.before), check.subject))


def _plots(policy: Policy, before: Traffic, now: Traffic) -> Iterator[tuple[str, list[str], list[float], list[float]]]:
    def binned(values: np.ndarray) -> list[float]:
        return (np.histogram(values.clip(0, 1), _BINS)[0] / len(values)).tolist()

    bins = [f"{low:.1f} to {low + 0.1:.1f}" for low in _BINS[:-1]]
    if policy.familiarity and len(before.scores) and len(now.scores):
        old, new = (binned(np.array(list(map(policy.familiarity.share, traffic.scores)))) for traffic in (before, now))
        yield "Familiarity", bins, old, new
    for key in [key for key in now.questions if key in before.questions][:3]:
        had = before.questions[key]
        has = now.questions[key]
        yield f"{has.name}: top probability", bins, binned(had.confidence), binned(has.confidence)
        shares = {
            name: (had.options[name] / had.options.total(), has.options[name] / has.options.total())
            for name in had.options | has.options
        }
        names = sorted(shares, key=lambda name: -abs(shares[name][0] - shares[name][1]))[:10]
        yield (
            f"{has.name}: the answers that moved most",
            names,
            [shares[name][0] for name in names],
            [shares[name][1] for name in names],
        )


def _groups(unfamiliar: dict[int, tuple[int, np.ndarray]], least: float, records: Dataset) -> list[UnfamiliarGroup]:
    """Group the unfamiliar texts by average linkage.

    Two texts at the edge of a familiar cluster are about `least`² alike.
    """
    if len(unfamiliar) < _SMALLEST_GROUP:
        return []
    numbers, vectors = map(np.array, zip(*unfamiliar.values()))
    clusters = fcluster(linkage(vectors, "average", "cosine").clip(0), 1 - least**2, "distance")
    groups = []
    for cluster in np.argsort(-np.bincount(clusters), kind="stable")[:_GROUPS]:
        if (members := clusters == cluster).sum() >= _SMALLEST_GROUP:
            typical = numbers[members][np.argsort(-vectors[members] @ vectors[members].mean(0))[:_EXAMPLES]].tolist()
            rows = (row_about(records[number], number, {}) for number in typical)
            groups.append(
                UnfamiliarGroup(
                    size=int(members.sum()), examples=[GroupMember(id=row["id"], text=str(row["text"])) for row in rows]
                )
            )
    return groups


@checks_keywords
def drift(
    model: Model,
    data: Data,
    *,
    report: PathLike | None = None,
    split: str | None = None,
    **options: Unpack[AnsweringOptions],
) -> Drift:
    """Compare a model's answers to unlabelled data with those to the data that it was calibrated on.

    It tests familiarity, confidence, the share reviewed, the mix of answers, and floods of one text or of empty states.
    On a fresh sample of the same traffic, it raises a false alarm at most 5% of the time.

    Args:
        report: An HTML file to write, with plots.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> processors.drift(model, [{"state": f"Ein ganz anderer Text, Nummer {n}"} for n in range(50)]).drifted
    True
    """
    predictor = Predictor.open(model, ModelArguments.of(options))
    reader = unlabelled_reader(predictor, rereadable(data), split, options)
    policy = predictor.policy
    if policy.traffic is None:
        raise ValueError(f"{predictor.name} has no record of held-out answers to compare with; `calibrate` makes one")
    if report:
        reader.protect(report, *paths_of(model))
    records = reader.stored(reader.choose("test"))
    least = least_of(policy)
    unfamiliar = dict[int, tuple[int, np.ndarray]]()

    def noting(every: Iterator[Logits]) -> Iterator[Logits]:
        first = 0
        for logits in every:
            for at, state in enumerate(logits.states):
                if (
                    state.score < least
                    and not state.is_empty
                    and logits.vectors is not None
                    and len(unfamiliar) < _CLUSTERED
                    and logits.vectors[at].any()
                ):
                    unfamiliar.setdefault(
                        copy_digest(str(logits.columns.table["state"][at])), (first + at, logits.vectors[at].copy())
                    )
            first += len(logits.states)
            yield logits

    with reader.locating():
        answers = answers_to(noting(logits_of(predictor, records, "Answering"))).decided(policy)
    now = traffic_of(answers)
    if reader.on_error == "skip":  # a table's row with no text never becomes a record
        problems = (entry.result for entry in reader.scan(reader.choose("test")))
        empty = sum(isinstance(problem, JevError) and problem.cause == "no state" for problem in problems)
        now.volume = now.volume._replace(records=now.volume.records + empty, empty=now.volume.empty + empty)
    checks = _checks(policy, policy.traffic, now)
    if not any(check.drifted or check.kind != "floods" for check in checks):
        raise ValueError(
            "nothing can be compared: the data has too few texts, or asks none of the calibrated questions"
        )
    held_out = max(
        [
            len(policy.traffic.scores),
            *(of_question.options.total() for of_question in policy.traffic.questions.values()),
        ]
    )
    states = len(np.unique(answers.tags["copy"]))
    plots = list(_plots(policy, policy.traffic, now))
    result = Drift(states, held_out, checks, _groups(unfamiliar, least, records), plots)
    if report:
        with staged_file(report) as path:
            path.write_text(result.to_html(), encoding="utf-8")
    return result
