"""`load`: any source of records as Arrow."""

from .io.outputs import PathLike
from .io.remote import Token
from .reader import Data, Reader
from .records.record import Splits
from .tables.settings import Questions, State


def load(
    source: Data,
    config: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    dialect: str | None = None,
    on_error: str = "raise",
    num_proc: int | None = None,
    cache_dir: str | None = None,
    token: Token = None,
    questions: PathLike | Questions | None = None,
    state: State | None = None,
) -> Splits:
    """Load jev records in any dialect into one typed schema.

    Args:
        source: A file, a glob, a folder of splits, a Hub id, a list of files, a list of dicts, a `Dataset`, a
            DataFrame, or a dict of these by split.
        config, revision, token: Which part and commit of a Hub data set, and the right to read it. The config "*"
            joins them all, and a record that names no `source` then takes its config's name.
        split: Return this split alone, or a slice of it such as "train[:100]" or "train[90%:]".
        streaming: Read on demand and store nothing.
        dialect: Read every record in this dialect, rather than recognise each.
        on_error: "raise" a `JevError` at the first bad record, or "skip" bad records with a warning that counts them.
        num_proc, cache_dir: As in `load_dataset`.
        questions, state: If the source is a table, what its columns mean: a YAML file, or the same as a dict. With
            no `state`, they are jev questions to ask of every record.

    Returns:
        A `DatasetDict`, or a `Dataset` if `split` is given; their iterable counterparts when streaming.

    >>> jev_dataset.load("data").num_rows
    {'train': 48, 'validation': 16, 'test': 16}
    """
    reader = Reader(
        source,
        split,
        config=config,
        data_revision=revision,
        dialect=dialect,
        on_error=on_error,
        num_proc=num_proc,
        token=token,
        questions=questions,
        state=state,
    )
    loaded = reader.load(reader.split, streaming, cache_dir)
    return loaded if split is None else loaded[reader.split]
