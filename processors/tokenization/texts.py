"""What the small tokenizers share: reading a data set's text, and being found by `AutoTokenizer`."""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from jev_dataset import load
from jev_dataset.io.edited import holds_rows
from jev_dataset.reader import Data
from jev_dataset.records.values import loads

from ..layouts.prompts import DEFAULT_PROMPT


def register(tokenizer: type) -> None:
    """Register a tokenizer class.

    `AutoTokenizer` finds a saved class by name among registered ones, and registers them under a config class.
    """
    AutoTokenizer.register(type(f"{tokenizer.__name__}Config", (PreTrainedConfig,), {}), tokenizer, exist_ok=True)


def _rows(data: Any) -> Iterator[Mapping[str, Any]]:
    """Yield stored rows, from anything that `jev_dataset.load` takes; context/completion rows pass as they are."""
    if isinstance(data, Mapping):
        for split in [data["train"]] if "train" in data else data.values():
            yield from _rows(split)
    elif isinstance(data, str) or hasattr(data, "__fspath__"):
        yield from _rows(load(data, streaming=True))
    elif holds_rows(data) or "completion" in next(iter(data), {}):
        yield from data
    else:
        yield from load(list(data), split="train")


def _rendered(stored: Mapping[str, Any]) -> tuple[str, list[str]]:
    described = zip(stored["options"], stored["descriptions"])
    asked = stored["instructions"]
    options = [DEFAULT_PROMPT.option(stored["type"], name, text and loads(text)) for name, text in described]
    return "" if asked is None else DEFAULT_PROMPT.instructions(loads(asked)), options


def questions_of(data: Data) -> Iterator[tuple[str, list[str]]]:
    """Return each question's instructions and options, as the model reads them. Of several splits, train is read."""
    return (_rendered(question) for row in _rows(data) for question in row["questions"])


def texts_of(data: Data) -> Iterator[str]:
    """Yield every text that the model reads, in its order and as often."""
    for row in _rows(data):
        if "completion" in row:
            yield from (row["context"], row["completion"])
            continue
        yield DEFAULT_PROMPT.state(loads(row["state"]))
        for question in row["questions"]:
            instructions, options = _rendered(question)
            yield from (instructions, *options)
