"""Jev records in Arrow. Importing this package makes `load_dataset("jev", ...)` work."""

from .builder import register
from .corpus.audit import validate
from .corpus.census import stats
from .corpus.editing import map_records as map
from .corpus.editing import to_pandas
from .corpus.mixing import mix
from .corpus.splits import split
from .errors import JevError, JevWarning
from .hub import push
from .loading import load
from .records.record import to_record
from .saving import save
from .tables.convert import from_table

__all__ = [
    "JevError",
    "JevWarning",
    "from_table",
    "load",
    "map",
    "mix",
    "push",
    "save",
    "split",
    "stats",
    "to_pandas",
    "to_record",
    "validate",
]

register()
