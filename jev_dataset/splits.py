"""Assigns records to splits by a seeded hash, so that a record keeps its side when the file grows."""

from collections.abc import Iterable, Sequence
from typing import Any

from .errors import JevError, show
from .records import Record, digest, source_of, state_digest
from .values import encode, loads

_HELD_OUT = -1


class Splitter:
    """Records that share a state or a group, directly or through others, form one unit and go to one side.

    A unit's side is the hash of its first record's group, or else state. Appending records therefore moves none,
    unless a new record joins two units or ties one to a held-out source.

    Args:
        group_by: A field of the record, with dots for nesting. By default `group_id`, where a record has one.
        hold_out: Sources that go to test whole.
    """

    def __init__(
        self, validation: float, test: float, seed: int = 0, group_by: str | None = None, hold_out: Sequence[str] = ()
    ) -> None:
        if min(validation, test) < 0 or validation + test >= 1:
            raise ValueError(
                f"the validation and test shares ({validation} and {test}) must leave something to train on"
            )
        self.validation, self.test, self.seed = validation, test, seed
        self.group_by, self.hold_out = group_by, set(hold_out)
        self._parent: dict[int, int] = {}
        self._sides: dict[int, str] = {}

    def _group(self, record: Record) -> int | None:
        path = self.group_by or "group_id"
        value: Any = loads(record.extra or "{}")
        if path.startswith("state."):
            value["state"] = loads(record.state)
        for key in [path] if path in value else path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return None if value is None else digest(b"group" + encode(value))

    def _root(self, node: int) -> int:
        while (parent := self._parent.get(node, node)) != node:
            self._parent[node] = node = self._parent.get(parent, parent)
        return node

    def _join(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self._parent[high] = self._parent[low] = low

    def survey(self, records: Iterable[Record]) -> None:
        """The first pass, which finds the units."""
        unseen, grouped = set(self.hold_out), False
        for record in records:
            if (group := self._group(record)) is not None:
                grouped = True
                self._join(state_digest(record.state), group)
            if self.hold_out and (
                held := self.hold_out & {record.source, *(source_of(question.extra) for question in record.questions)}
            ):
                unseen -= held
                self._join(state_digest(record.state), _HELD_OUT)
        if unseen:
            raise JevError("no such source", f"no record's 'source' is {show(sorted(unseen))}")
        if self.group_by and not grouped:
            raise JevError("no such field", f"no record has {show(self.group_by)}")

    def side(self, record: Record) -> str:
        """The second pass, in the same order."""
        state = state_digest(record.state)
        unit = self._root(state)
        if unit == _HELD_OUT:
            return "test"
        draw = digest(f"{self.seed} {self._group(record) or state}".encode()) / (1 << 63)
        side = "test" if draw < self.test else "validation" if draw >= 1 - self.validation else "train"
        return self._sides.setdefault(unit, side) if state in self._parent else side
