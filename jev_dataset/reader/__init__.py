"""The `Reader` behind every function that takes `data`."""

from .reader import READING, Data, Reader, rereadable

__all__ = ["READING", "Data", "Reader", "rereadable"]
