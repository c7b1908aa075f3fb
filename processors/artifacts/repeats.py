"""Tells the questions that a data set asks again and again from those that are one record's own text."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Repeats(Generic[Key]):
    """The set of the keys that have come with more than one state. Only those may be saved with a model."""

    def __init__(self) -> None:
        self._only_state: dict[Key, int | None] = {}  # None once there has been another

    def add(self, key: Key, states: Iterable[int | None]) -> None:
        for state in states:
            if self._only_state.setdefault(key, state) != state:
                self.mark(key)

    def mark(self, key: Key) -> None:
        self._only_state[key] = None

    def update(self, other: "Repeats[Key]") -> None:
        for key, state in other._only_state.items():
            self.add(key, [state])

    def __contains__(self, key: Key) -> bool:
        return self._only_state.get(key, 0) is None

    @property
    def distinct(self) -> int:
        """Return the count of the keys that have come at all."""
        return len(self._only_state)
