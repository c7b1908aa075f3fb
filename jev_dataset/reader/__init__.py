"""The `Reader` behind every function that takes `data`."""

from .parts import ReadingOptions
from .reader import Data, Purpose, Reader, rereadable

__all__ = ["Data", "Purpose", "Reader", "ReadingOptions", "rereadable"]
