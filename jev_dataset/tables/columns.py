"""Turns the cells of a column, or of several raters' columns, into a question."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import JevError, show
from ..records.labels import as_text, position, spread, truth
from ..records.values import MAX_OPTIONS, Json, JsonObject

_KEYS = ("column", "columns", "type", "instructions", "criteria", "start", "separator")
_TYPES = ("choice", "score", "noul", "multi")
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?0?[0-9])?")  # so that "007" stays a name
_WIDEST_SCALE = 21


def _number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text)
    return float(text) if _NUMBER.fullmatch(text) else None


def _look(label: str) -> str:
    """Equal for labels that a reader would take for one."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _text(cell: Json) -> str:
    """A label as text. pandas turns a column of integers with a gap into floats, so 3.0 is "3"."""
    return as_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


class Column:
    """One entry of `questions`. Show it every row with `observe`, call `settle`, then ask for `questions`."""

    def __init__(self, name: str, spec: Any) -> None:
        spec = {"instructions": spec} if isinstance(spec, str) and spec else spec or {}
        if not isinstance(spec, Mapping) or set(spec) - set(_KEYS):
            raise JevError("unknown setting", f"{show(spec)}; the settings are {', '.join(_KEYS)}", question=name)
        self.name, self.instructions = name, name if spec.get("instructions") is None else spec["instructions"]
        columns = spec.get("columns") or spec.get("column") or name
        self.columns: list[str] = [columns] if isinstance(columns, str) else list(columns)
        self.kind = str(spec["type"]).strip().lower() if spec.get("type") else None
        if self.kind not in (None, *_TYPES):
            raise JevError("unknown type", f"{show(spec['type'])} is not one of {', '.join(_TYPES)}", question=name)
        self.criteria, self.separator = spec.get("criteria"), spec.get("separator")
        if not isinstance(self.criteria, dict | list | None):
            raise JevError(
                "criteria of the wrong shape", f"{show(self.criteria)} is not a list or an object", question=name
            )
        self.start = None if spec.get("start") is None else _number(_text(spec["start"]))
        if self.start is None and spec.get("start") is not None:
            raise JevError("start is not a number", show(spec["start"]), question=name)
        self.kind = self.kind or ("multi" if self.separator else None)
        self.names: list[str] = []
        self._seen: dict[str, tuple[str, int]] = {}

    def _labels(self, cell: Json) -> list[str]:
        parts = cell.split(self.separator) if isinstance(cell, str) and self.separator else cell
        return [
            text
            for part in (parts if isinstance(parts, list) else [parts])
            if part is not None and (text := _text(part))
        ]

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        for column in self.columns:
            if isinstance(row.get(column), list):
                self.kind = self.kind or "multi"
            for label in self._labels(row.get(column)):
                number = _number(label)
                if number is not None and not number.is_integer() and len(self._seen) > 64 and self.kind != "choice":
                    self._seen.setdefault(
                        str(int(number // 1)), (file, line)
                    )  # of mean ratings, only the range matters
                    label = str(int(number // 1) + 1)
                self._seen.setdefault(label, (file, line))
            if len(self._seen) > MAX_OPTIONS:
                raise JevError(
                    "too many options", f"over {MAX_OPTIONS:,} different cells in {show(column)}", file, line, self.name
                )

    def _refuse(self, cause: str, label: str, advice: str) -> JevError:
        return JevError(cause, f"{show(label)} {advice}", *self._seen[label], self.name)

    def _infer(self) -> str:
        texts = [label for label in self._seen if _number(label) is None]
        if isinstance(self.criteria, dict):
            return (
                "noul" if len(self.criteria) <= 2 and all(truth(key) is not None for key in self.criteria) else "choice"
            )
        if self.criteria:
            return "score" if self._seen and not texts else "choice"
        if not self._seen:
            raise JevError("no labels", "give `type` and `criteria` for an empty column", question=self.name)
        if all(truth(label) is not None or _number(label) in (0, 1) for label in self._seen):
            return "noul"
        if not texts:
            return "score"
        odd = [text for text in texts if not text.isdigit()]
        if odd and (len(odd) <= len(self._seen) - len(texts) or all(re.fullmatch(r"\d+,\d+", text) for text in odd)):
            raise self._refuse("ambiguous column", odd[0], "is among numbers; correct it, or give `type`")
        return "choice"

    def _settle_scale(self) -> None:
        numbers = [number for label in self._seen if (number := _number(label)) is not None]
        if not self.criteria:
            if texts := [label for label in self._seen if _number(label) is None]:
                raise self._refuse("rating is not a number", texts[0], "needs `criteria` to list the levels in order")
            if not numbers:
                raise JevError("no labels", "give `criteria` for an empty column", question=self.name)
            low, high = int(min(numbers) // 1), int(-(-max(numbers) // 1))
            if high - low >= _WIDEST_SCALE:
                detail = f"numbers from {low} to {high} do not look like a rating; give `type: choice`, or `criteria`"
                raise JevError("ambiguous column", detail, question=self.name)
            self.criteria = [str(level) for level in range(low, high + 1)]
        self.names = [as_text(level) for level in self.criteria]
        levels = [_number(name) for name in self.names]
        if self.start is not None or not numbers:
            return
        if levels[0] is not None and levels == [levels[0] + step for step in range(len(levels))]:
            self.start = levels[0]
        elif not set(self._seen) <= set(self.names):
            starts = [start for start in (0, 1) if start <= min(numbers) and max(numbers) < start + len(levels)]
            if len(starts) != 1:
                detail = (
                    f"which number is {show(self.names[0])}? The cells run from {min(numbers):g} to "
                    f"{max(numbers):g}; give `start`"
                )
                raise JevError("ambiguous column", detail, question=self.name)
            self.start = starts[0]

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        """Fix the type and the options, from the settings, the table's declared categories, or else the cells."""
        if categories and self.kind != "noul":
            self.criteria, self.kind = self.criteria or categories, self.kind or ("score" if ordered else "choice")
        self.kind = self.kind or self._infer()
        if self.kind == "score":
            self._settle_scale()
        elif self.kind != "noul":
            if not self.criteria:
                spellings: dict[str, str] = {}
                for label in self._seen:
                    if (other := spellings.setdefault(_look(label), label)) != label:
                        raise self._refuse(
                            "ambiguous label",
                            label,
                            f"is also written {ascii(other)[:100]}; list the options in `criteria`",
                        )
                self.criteria = sorted(self._seen)
            self.names = [as_text(name) for name in self.criteria]

    def _index(self, label: str) -> float:
        number = _number(label)
        if self.kind == "noul":
            return position("noul", label if number is None else number, [])
        if self.kind == "score" and number is not None and self.start is not None:
            if not 0 <= number - self.start <= len(self.names) - 1:
                raise JevError(
                    "rating outside the scale",
                    f"{show(label)} is not from {self.start:g} to {self.start + len(self.names) - 1:g}",
                )
            return number - self.start
        return position("choice", label, self.names)

    def _nouls(self, cells: list[Json]) -> Iterator[tuple[str, JsonObject]]:
        rated = [{self._index(label) for label in self._labels(cell)} for cell in cells if cell is not None]
        for index, option in enumerate(self.names):
            asked = as_text(self.instructions)
            question: JsonObject = {
                "type": "noul",
                "instructions": asked.replace("{label}", option) if "{label}" in asked else f"{asked}: {option}",
            }
            if isinstance(self.criteria, dict) and self.criteria.get(option) is not None:
                question["criteria"] = {"true": self.criteria[option]}
            votes = [index in chosen for chosen in rated]
            gold = (
                {}
                if not votes
                else {"label": votes[0]}
                if len(self.columns) == 1
                else {"soft": sum(votes) / len(votes)}
            )
            yield f"{self.name}.{option}", {**question, **gold}

    def questions(self, row: JsonObject) -> Iterator[tuple[str, JsonObject]]:
        cells = [row.get(column) for column in self.columns]
        if self.kind == "multi":
            yield from self._nouls(cells)
            return
        question = {
            "type": self.kind,
            "instructions": self.instructions,
            **({"criteria": self.criteria} if self.criteria else {}),
        }
        votes = [self._index(label) for cell in cells for label in self._labels(cell)]
        if len(votes) == 1 and len(self.columns) == 1:
            question["label"] = self.names[int(votes[0])] if self.kind == "choice" else votes[0]
        elif votes and self.kind == "noul":
            question["soft"] = sum(votes) / len(votes)
        elif votes:
            question["soft"] = [
                sum(shares) / len(votes) for shares in zip(*(spread(vote, len(self.names)) for vote in votes))
            ]
        yield self.name, question
