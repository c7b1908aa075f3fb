"""Finds questions that differ only in their name."""

from collections.abc import Hashable, Iterable

from jev_dataset.errors import show, warn


def warn_of_twins(names: Iterable[str], keys: Iterable[Hashable]) -> None:
    first: dict[Hashable, str] = {}
    if twins := [(first[key], name) for name, key in zip(names, keys) if first.setdefault(key, name) != name]:
        warn(
            f"The questions {show(twins[0][0])} and {show(twins[0][1])} have the same instructions and options. "
            "A model never reads a question's name, so they are one question to it. Word each differently."
        )
