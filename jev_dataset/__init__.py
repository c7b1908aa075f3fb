"""Jev records in Arrow. Importing this package makes `load_dataset("jev", ...)` work."""

from .builder import register
from .errors import JevError, JevWarning
from .loading import load
from .records import to_record

__all__ = ["JevError", "JevWarning", "load", "to_record"]

register()
