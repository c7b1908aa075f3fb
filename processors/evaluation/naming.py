"""Gives each question of the scored data the name that its metrics go by. Sources may share a name, as in `label`."""

import re
from collections import Counter

import numpy as np

from jev_dataset.io.digests import digest_of
from jev_dataset.records.questions import Question
from jev_dataset.records.values import loads

from ..layouts.rendering import render
from .scored import Scored, members_of

_PLAIN_NAME = re.compile(r"[\w -]*")
_OFTEN = 10
_CHARACTERS = 40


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
