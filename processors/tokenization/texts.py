"""What the small tokenizers share: reading a data set's text, and being found by `AutoTokenizer`."""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from jev_dataset import load
from jev_dataset.schema import FEATURES
from jev_dataset.values import loads

from ..render import render, render_option


def register(tokenizer: type) -> None:
    """`AutoTokenizer` finds a saved class by name among registered ones, and registers them under a config class."""
    AutoTokenizer.register(type(f"{tokenizer.__name__}Config", (PreTrainedConfig,), {}), tokenizer, exist_ok=True)


def _rows(data: Any) -> Iterator[Mapping[str, Any]]:
    """Stored rows, from anything that `jev_dataset.load` takes; context/completion rows pass as they are."""
    if isinstance(data, Mapping):
        for split in [data["train"]] if "train" in data else data.values():
            yield from _rows(split)
    elif isinstance(data, str) or hasattr(data, "__fspath__"):
        yield from _rows(load(data, streaming=True))
    elif getattr(data, "features", None) == FEATURES or "completion" in next(iter(data), {}):
        yield from data
    else:
        yield from load(list(data), split="train")


def _rendered(question: Mapping[str, Any]) -> tuple[str, list[str]]:
    described = zip(question["options"], question["descriptions"])
    options = [render_option(question["type"], name, text and loads(text)) for name, text in described]
    return "" if question["instructions"] is None else render(loads(question["instructions"])), options


def questions_of(data: Any) -> Iterator[tuple[str, list[str]]]:
    """Each question's instructions and options, as the model reads them. Of several splits, train is read."""
    return (_rendered(question) for row in _rows(data) for question in row["questions"])


def texts_of(data: Any) -> Iterator[str]:
    """Every text that the model reads, in its order and as often."""
    for row in _rows(data):
        if "completion" in row:
            yield from (row["context"], row["completion"])
            continue
        yield render(loads(row["state"]))
        for question in row["questions"]:
            instructions, options = _rendered(question)
            yield from (instructions, *options)
