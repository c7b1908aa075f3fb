"""Jev records in Arrow. Importing this package makes `load_dataset("jev", ...)` work."""

from .builder import register
from .errors import JevError, JevWarning
from .loading import load
from .records import to_record
from .tables.convert import from_table

__all__ = ["JevError", "JevWarning", "from_table", "load", "to_record"]

register()
