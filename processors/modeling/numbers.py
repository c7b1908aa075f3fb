"""Lets predictions, which hold only numbers, name the model that made them."""

import secrets
from typing import Any
from weakref import WeakKeyDictionary

import torch

_NUMBERS: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


def number_of(model: torch.nn.Module) -> int:
    """Return the model's number. No other model of this process has it, and no other process is likely to."""
    if model not in _NUMBERS:
        _NUMBERS[model] = secrets.randbits(62)
    return _NUMBERS[model]


def model_among(numbers: set[int]) -> Any:
    """Return the model of this process that has one of the numbers, if it still lives. Each rank has its own."""
    return next((model for model, number in _NUMBERS.items() if number in numbers), None)
