"""The keywords of every function that takes `data`."""

from typing import TypedDict

from ..io.outputs import PathLike
from ..io.remote import Token
from ..keywords import pick
from ..tables.settings import Questions, State


class ReadingOptions(TypedDict, total=False):
    """How to read the data.

    Attributes:
        questions, state: If the data is a table, what its columns mean, as in `load`.
        dialect: Read every record in this dialect, rather than recognise each.
        on_error: "raise" at the first bad record, or "skip" bad records with a warning that counts them.
        config, data_revision, token: Which part and commit of a Hub data set, and the right to read it.
        num_proc: The number of processes that read and encode.
    """

    questions: PathLike | Questions | None
    state: State | None
    dialect: str | None
    on_error: str
    config: str | None
    data_revision: str | None
    token: Token
    num_proc: int | None


def for_other_data(options: ReadingOptions) -> ReadingOptions:
    """Return the options that also suit a function's second source, such as its examples."""
    shared = ("questions", "state", "token", "on_error")
    return pick(ReadingOptions, {name: value for name, value in options.items() if name in shared})
