"""The values of `option_layout`."""

from .base import Isolated, Sequential
from .biencoder import BiEncoder

LAYOUTS = {layout.name: layout for layout in (Sequential, Isolated, BiEncoder)}
