"""Keyword groups: public functions declare theirs as a `TypedDict`, and hand each part on to whatever reads it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import ParamSpec, TypeVar, cast, get_args

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
Group = TypeVar("Group", bound=Mapping[str, object])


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
