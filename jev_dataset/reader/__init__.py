"""The `Reader` behind every function that takes `data`."""

from .options import ReadingOptions
from .reader import Data, Reader, rereadable

__all__ = ["Data", "Reader", "ReadingOptions", "rereadable"]
