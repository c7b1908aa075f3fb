"""The one error that bad data raises, the one warning, and how messages name values, settings and wrong keywords."""

import functools
import inspect
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import ParamSpec, TypeVar, cast, get_args

from datasets.exceptions import DatasetGenerationError

_short = reprlib.Repr()
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
Group = TypeVar("Group", bound=Mapping[str, object])


_short.maxstring = _short.maxother = 100
_short.maxlist = _short.maxdict = 8
_short.maxlevel = 3
_as_flags = ContextVar("as_flags", default=False)


def show(value: object) -> str:
    """Return a value for a message: short, on one line, and with control characters escaped."""
    return _short.repr(value)


def setting(name: str, value: str | None = None) -> str:
    """Return a setting as its user would type it: a keyword in Python, and a flag in the command."""
    if _as_flags.get():
        return f"--{name.replace('_', '-')}" + ("" if value is None else f" {value}")
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


@contextmanager
def naming_flags() -> Iterator[None]:
    token = _as_flags.set(True)
    try:
        yield
    finally:
        _as_flags.reset(token)


class JevError(DatasetGenerationError, ValueError):
    """Input that cannot be read as it stands.

    `datasets` hides any other exception of a builder in a `__cause__`; it lets this base class through.

    Attributes:
        cause: The kind of problem, free of the user's values, so that problems can be grouped by it.
        detail: The offending value, and what to do about it.
        file, line, question: Where it is, as far as known. In Parquet or a list, `line` is the row, from 1.
        fatal: The rest of the file cannot be read, so the problem cannot be skipped.
        split, record: Where it is in a data set that was already loaded; `record` counts from 0.
        id: The record's own, if it has one that could be read.
        others: The problems of the same record's later questions.

    >>> try:
    ...     jev_dataset.load([{"state": "Hello", "questions": {"q": {"type": "essay"}}}])
    ... except jev_dataset.JevError as error:
    ...     error.line, error.question, error.cause
    (1, 'q', 'unknown type')
    """

    def __init__(
        self,
        cause: str,
        detail: str = "",
        file: str | None = None,
        line: int | None = None,
        question: str | None = None,
        fatal: bool = False,
    ) -> None:
        super().__init__(cause, detail)  # pickling calls the class with these two, then restores the attributes
        self.cause = cause
        self.detail = detail
        self.fatal = fatal
        self.file = file
        self.line = line
        self.question = question
        self.split: str | None = None
        self.record: int | None = None
        self.others: list[JevError] = []
        self.id: object = None

    def at(self, file: str | None = None, line: int | None = None, question: str | None = None) -> "JevError":
        """Fill in the parts of the location that are still unknown."""
        self.file = self.file or file
        self.line = self.line or line
        self.question = question if self.question is None else self.question
        return self

    def __str__(self) -> str:
        place = [self.file, self.line and f"line {self.line}"]
        if self.question is not None:
            place.append(f"question {show(self.question)}")
        return ": ".join(filter(None, [", ".join(part for part in place if part), self.cause, self.detail]))


class JevWarning(UserWarning):
    """Something was skipped, cut or could not be kept.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     data = jev_dataset.load([*records, {"state": "no questions"}], on_error="skip")
    >>> caught[0].category is jev_dataset.JevWarning
    True
    """


def warn(message: str) -> None:
    warnings.warn(message, JevWarning, stacklevel=3)


def pick(group: type[Group], options: Mapping[str, object]) -> Group:
    """Return the options that belong to a group. One that is None counts as not given."""
    names = group.__annotations__
    return cast(Group, {name: value for name, value in options.items() if name in names and value is not None})


def refuse_unknown(function: str, given: Mapping[str, object], known: set[str]) -> None:
    for name in sorted(given.keys() - known):
        hint = "".join(f". Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{hint}")


def checks_keywords(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Refuse a keyword that `**options: Unpack[Group]` does not declare. Python itself would let any through."""
    *named, options = inspect.signature(function).parameters.values()
    (group,) = get_args(options.annotation)
    known = {parameter.name for parameter in named} | set(group.__annotations__)

    @functools.wraps(function)
    def checked(*args: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        refuse_unknown(function.__name__, keywords, known)
        return function(*args, **keywords)

    return checked
