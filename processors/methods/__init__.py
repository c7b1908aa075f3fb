"""The methods, each in a folder of its own. docs/architecture.md says how to add one."""

from collections.abc import Callable
from importlib import import_module

from .base import Method

# Where the user names no layout, the first method that suits the backbone and the data is chosen. The last suits any.
_FOLDERS = [
    "entailment",
    "passages",
    "biencoder",
    "likelihood",
    "letters",
    "pointer",
]
METHODS: list[Method] = [import_module(f".{folder}", __name__).METHOD for folder in _FOLDERS]

# The backbones that a message advises, by what they suit. docs/results.md has their figures.
FOR_FIXED_QUESTIONS = "sentence-transformers/all-MiniLM-L6-v2"
FOR_NEW_QUESTIONS = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
FOR_READING = "HuggingFaceTB/SmolLM2-135M-Instruct"


def layout_names() -> list[str]:
    """Return the values of `option_layout`."""
    return [name for method in METHODS for name in method.layouts]


def layouts_where(has: Callable[[Method, str], bool]) -> str:
    """Return the layouts that have some ability, as words for a message."""
    return " or ".join(layout for method in METHODS for layout in method.layouts if has(method, layout))


def general_layout(isolates_options: bool = False) -> str:
    """Return the layout for a backbone that no method is made for."""
    return list(METHODS[-1].layouts)[isolates_options]


def language_layouts(parameters: int = 0) -> list[str]:
    """Return the layouts in which a plain language model of this size answers as it is, the best first."""
    needs = {next(iter(method.layouts)): method.fewest_parameters for method in METHODS}
    known = {layout: fewest for layout, fewest in needs.items() if fewest is not None}
    return sorted(known, key=lambda layout: (known[layout] > parameters, -known[layout]))


def method_of(layout: str) -> Method:
    """Return the method that has this layout."""
    for method in METHODS:
        if layout in method.layouts:
            return method
    raise ValueError(f"`option_layout` must be one of {', '.join(layout_names())}, not {layout!r}")


def method_named(name: str) -> Method:
    """Return the method that a saved model names as its readout."""
    for method in METHODS:
        if method.name == name:
            return method
    known = [method.name for method in METHODS]
    raise ValueError(f"this model has the readout {name!r}, and this release knows {known}")
