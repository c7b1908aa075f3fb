"""Brings what earlier releases stored up to today's formats. Each function changes a file's content in place."""

from typing import Any

Stored = dict[str, Any]


def _upgrade_wording(saved: Stored) -> None:
    """A likelihood model keeps the texts that it learnt, and a rename did not know its question's name."""
    if (saved.get("prompt") or {}).get("name") == "likelihood":
        saved["prompt"]["drops_short_names"] = True
    for rename in saved.get("renames", ()):
        rename |= {"question": None, "other_questions": []}


def upgrade_processor(saved: Stored, version: int) -> None:
    if version < 4:
        _upgrade_wording(saved)


def upgrade_manifest(saved: Stored, version: int) -> None:
    """Upgrade the `encoding.json` of an encoded folder."""
    if version < 2:
        _upgrade_wording(saved["processor"])


def upgrade_frequencies(saved: Stored, version: int) -> None:
    """Version 1 counted by a question's name, so its counts go to any question of that name and type."""
    if version < 2:
        questions: dict[tuple[str, str], dict[str, float]] = {}
        for key, count in saved.pop("counts").items():
            kind, name, option = key.split("\x1f", 2)
            questions.setdefault((kind, name), {})[option] = count
        saved["questions"] = [
            {"type": kind, "name": name, "key": "", "counts": counts} for (kind, name), counts in questions.items()
        ]


def upgrade_policy(saved: Stored, version: int) -> None:
    """Version 1 counted only distinct states, so each is taken to have come once."""
    if version < 2 and (traffic := saved["traffic"]):
        answered = [sum(question["options"].values()) for question in traffic["questions"].values()]
        traffic["volume"] = {"records": max(answered, default=0), "empty": 0, "commonest": 1}
        for question in traffic["questions"].values():
            question.setdefault("less_familiar", {})
