"""Answers beside their gold distributions: what every metric is computed from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jev_dataset.io.outputs import digest_of
from jev_dataset.records.questions import KINDS, Question
from jev_dataset.records.values import loads

from .. import ragged
from ..artifacts.policy import Policy
from ..encoding.prompts import render

_PLAIN_NAME = re.compile(r"[\w -]*")
_OFTEN = 10
_CHARACTERS = 40


def members_of(values: np.ndarray) -> dict[Any, np.ndarray]:
    """Return the indices of each value, in the order of the values."""
    names, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return dict(zip(names, np.split(np.argsort(which, kind="stable"), ragged.offsets_of(counts)[1:-1])))


@dataclass(frozen=True)
class Scored:
    """Labelled questions, as flat arrays.

    Attributes:
        log_probs, gold: One entry an option.
        counts, kinds, records: One entry a question: its number of options, its type, and its record's index.
        tags: Further arrays with one entry a question, to group by. `asked` is the `Question`, `key` its
            `question_key`, `name` its name, and `question` the title that its metrics go by. `state` is its `State`,
            and `copy` and `group` are equal for records that are not independent.
        names: One entry an option: its name. `compute_metrics` has none.
    """

    log_probs: np.ndarray
    gold: np.ndarray
    counts: np.ndarray
    kinds: np.ndarray
    records: np.ndarray
    tags: dict[str, np.ndarray] = field(default_factory=dict)
    names: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, chosen: np.ndarray) -> "Scored":
        """Return the questions that a mask or an array of indices picks."""
        options = ragged.ranges(ragged.offsets_of(self.counts)[:-1][chosen], self.counts[chosen])
        tags = {name: values[chosen] for name, values in self.tags.items()}
        return Scored(
            self.log_probs[options],
            self.gold[options],
            self.counts[chosen],
            self.kinds[chosen],
            self.records[chosen],
            tags,
            None if self.names is None else self.names[options],
        )

    def with_misses(self, labels: np.ndarray) -> "Scored":
        """Add the labels that no option offers.

        A label that is not offered becomes one more option, which is right and has no probability.
        """
        ends = self.counts.cumsum()[is_missed := labels != ""]
        tags = {**self.tags, "unoffered": labels}
        log_probs = np.insert(self.log_probs, ends, -np.inf)
        gold = np.insert(self.gold, ends, 1)
        names = None if self.names is None else np.insert(self.names, ends, labels[is_missed])
        return Scored(log_probs, gold, self.counts + is_missed, self.kinds, self.records, tags, names)

    def by(self, tag: str) -> dict[Any, np.ndarray]:
        return members_of(self.tags[tag])

    @property
    def is_labelled(self) -> np.ndarray:
        return ragged.sums(self.gold, self.counts) > 0

    def labelled(self) -> "Scored":
        return self.select(self.is_labelled)

    def tempered(self, policy: Policy) -> "Scored":
        return replace(
            self, log_probs=policy.log_probs(self.log_probs, self.counts, self.kinds, self.tags.get("key", ()))
        )

    def decided(self, policy: Policy) -> "Scored":
        """Return raw answers as the policy gives them.

        The tag `reason` is why each needs review; empty if it does not.
        """
        tempered = self.tempered(policy)
        confidence = np.exp(ragged.maxima(tempered.log_probs, tempered.counts)).tolist()
        given = (
            tempered.tags["key"],
            map(KINDS.__getitem__, tempered.kinds.tolist()),
            confidence,
            tempered.tags["state"],
        )
        reasons = np.array([reason or "" for reason in map(policy.review_reason, *given)], "O")
        return replace(tempered, tags={**tempered.tags, "reason": reasons})

    def independent(self, by_question: bool = True) -> np.ndarray:
        """Return a mask that leaves each question one answer for each state and each group.

        Which one is drawn by lot.
        """
        kept = np.random.default_rng(0).permutation(len(self))
        asked = np.unique(self.tags["key"], return_inverse=True)[1] * by_question
        for unit in ("copy", "group"):
            pairs = np.unique(self.tags[unit], return_inverse=True)[1] * len(self) + asked
            kept = kept[np.sort(np.unique(pairs[kept], return_index=True)[1])]
        return np.isin(np.arange(len(self)), kept)

    @classmethod
    def join(cls, parts: Sequence["Scored"]) -> "Scored":
        names = ["log_probs", "gold", "counts", "kinds", "records"] + ["names"] * (parts[0].names is not None)
        tags = {name: np.concatenate([part.tags[name] for part in parts]) for name in parts[0].tags}
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names}, tags=tags)


def _parts(scored: Scored, members: np.ndarray) -> list[np.ndarray]:
    """Split the answers under one name by question. Those that few states are asked stay together, by source."""
    often = max(2, min(_OFTEN, len(members) / 20))
    parts: list[np.ndarray] = []
    rare: list[np.ndarray] = []
    for places in members_of(scored.tags["key"][members]).values():
        repeats = len(set(scored.tags["copy"][members[places]].tolist())) >= often
        (parts if repeats or len(places) == len(members) else rare).append(members[places])
    if rare:
        rest = np.concatenate(rare)
        origins = np.array(
            [f"{kind} {source}" for kind, source in zip(scored.kinds[rest], scored.tags["source"][rest])]
        )
        parts += [rest[places] for places in members_of(origins).values()]
    return parts


def _hints(scored: Scored, part: np.ndarray) -> list[str]:
    """Return what could tell a question from its namesakes, the plainest first."""
    sources = set(scored.tags["source"][part])
    named = sources.pop() if len(sources) == 1 else ""
    source = named if _PLAIN_NAME.fullmatch(named) else ""  # a title is published, and a source may be a private path
    question: Question = scored.tags["asked"][part[0]]
    if len(set(scored.tags["key"][part])) > 1 or len(set(scored.tags["copy"][part].tolist())) == 1:
        return [
            source,
            "various",
            "various",
            f"various, {question.type} {source or named and digest_of([named.encode()])[:8]}".strip(),
        ]
    instructions = render(loads(question.instructions or '""'))[:_CHARACTERS]
    return [source, instructions, "/".join(question.options)[:_CHARACTERS], scored.tags["key"][part[0]][:8]]


def question_titles(scored: Scored) -> np.ndarray:
    """Return each answer's question's name. Where different questions share one, it says which in brackets."""
    titles = scored.tags["name"].copy()
    for name, members in scored.by("name").items():
        parts = _parts(scored, members)
        if len(parts) == 1:
            continue
        hints = [_hints(scored, part) for part in parts]
        uses = Counter(hint for choices in hints for hint in set(choices))
        for part, choices in zip(parts, hints):
            titles[part] = f"{name} ({next((hint for hint in choices if hint and uses[hint] == 1), choices[-1])})"
    return titles
